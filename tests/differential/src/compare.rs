//! Reads two transcripts side by side.

use crate::differences;
use crate::model::Model;
use crate::transcript::{COVERAGE, SECTION};
use std::collections::BTreeSet;
use std::io::BufRead;

/// Lines that are shown before the first one that differs.
const CONTEXT: usize = 8;
/// The comparison stops after this many differing sections.
const ENOUGH: usize = 40;

/// How two runs compare.
#[derive(Default)]
pub struct Verdict {
    /// An account of each difference that the manual does not list.
    pub problems: Vec<String>,
    /// The listed differences that were seen.
    pub listed: BTreeSet<String>,
    pub lines: usize,
    pub coverage: Vec<String>,
}

/// Splits a transcript at its sections. Each starts with its title.
fn sections(transcript: impl BufRead) -> impl Iterator<Item = Vec<String>> {
    let mut lines = transcript.lines().map_while(Result::ok).peekable();
    std::iter::from_fn(move || {
        let title = lines.next()?.trim_start_matches(SECTION).to_owned();
        Some(
            [title]
                .into_iter()
                .chain(std::iter::from_fn(|| lines.next_if(|line| !line.starts_with(SECTION))))
                .collect(),
        )
    })
}

fn account(stock: &[String], ours: &[String]) -> String {
    let same = stock.iter().zip(ours).take_while(|(stock, ours)| stock == ours).count();
    let mut text = format!("in {}, at line {same}:\n", stock[0]);
    // The line after the title says what the queues are like.
    let shown = (1..same).filter(|&index| index == 1 || index + CONTEXT >= same);
    text.extend(shown.map(|index| format!("          {}\n", stock[index])));
    for (name, lines) in [("stock  ", stock), ("ferroce", ours)] {
        text.extend(
            lines[same..]
                .iter()
                .map(String::as_str)
                .chain(["(end)"])
                .take(3)
                .map(|line| format!("  {name} {line}\n")),
        );
    }
    text
}

/// Compares stock's transcript with ferroce's. In a run that `is_complete`, every listed probe must differ.
pub fn compare(model: &Model, is_complete: bool, stock: impl BufRead, ours: impl BufRead) -> Verdict {
    let mut verdict = Verdict::default();
    for (stock, ours) in sections(stock).zip(sections(ours)) {
        verdict.lines += stock.len();
        let label = stock[0].strip_prefix("probe ").and_then(|rest| rest.split(' ').next());
        match label.filter(|label| differences::is_listed(model, label)) {
            _ if stock[0] == COVERAGE && ours[0] == COVERAGE => verdict.coverage = ours[1..].to_vec(),
            _ if stock == ours => {}
            Some(label) if stock[0] == ours[0] => _ = verdict.listed.insert(label.into()),
            // After a difference, the players reach their number of requests at different times.
            _ if stock[0] != ours[0] && !verdict.problems.is_empty() => {}
            _ => verdict.problems.push(account(&stock, &ours)),
        }
        if verdict.problems.len() == ENOUGH || stock[0] != ours[0] {
            return verdict;
        }
    }
    if verdict.coverage.is_empty() {
        verdict.problems.push("a player stopped before the end".into());
    } else if is_complete {
        let stale = differences::listed(model).filter(|label| !verdict.listed.contains(*label));
        verdict
            .problems
            .extend(stale.map(|label| format!("`{label}` is listed as a difference, but is none")));
    }
    verdict
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MODELS;

    fn problems(stock: &str, ours: &str) -> Vec<String> {
        compare(&MODELS[0], false, stock.as_bytes(), ours.as_bytes()).problems
    }

    #[test]
    fn a_changed_missing_or_cut_transcript_is_a_problem() {
        let whole = "== episode 1\nshape\nwqe 01\n== coverage\n1 requests\n";
        assert_eq!(problems(whole, whole), [""; 0]);
        assert!(problems(whole, &whole.replace("wqe 01", "wqe 02"))[0].contains("ferroce wqe 02"));
        assert!(problems(whole, &whole.replace("wqe 01\n", ""))[0].contains("ferroce (end)"));
        assert!(problems(whole, "== episode 1\nshape\nwqe 01\n")[0].contains("stopped"));
        assert!(problems("", "")[0].contains("stopped"));
    }
}
