//! Holds the disassembly of a `libferroce.so` to the table in `docs/barriers.md`.

mod listing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::ExitCode;

use listing::{BARRIERS, Flow, Function};

const PAGE: &str = include_str!("../../../../docs/barriers.md");

/// How far a path has got through each sequence of a cell, and whether it has met a barrier.
type Progress = (Vec<usize>, bool);

/// A path that hands over to another function of the table owes no more: that one is checked by itself.
fn handed_over((done, _): Progress) -> Progress {
    (done, false)
}

struct Check<'a> {
    /// Where the functions of the table start.
    entries: &'a BTreeSet<u64>,
    sequences: Vec<Vec<&'a str>>,
    /// The address of a barrier to overlook.
    missing: Option<u64>,
}

impl Check<'_> {
    /// The progress with which each path leaves a function. Notes the barriers that they pass in `met`.
    fn walk(&self, function: &Function, met: &mut BTreeSet<u64>) -> BTreeSet<Progress> {
        let (mut exits, mut seen) = (BTreeSet::new(), BTreeSet::new());
        let start = (vec![0; self.sequences.len()], false);
        let mut waiting = Vec::from_iter(function.code.keys().next().map(|&entry| (entry, start)));
        while let Some((at, mut progress)) = waiting.pop() {
            let Some(instruction) = function.code.get(&at) else {
                exits.insert(if self.entries.contains(&at) { handed_over(progress) } else { progress });
                continue;
            };
            if !seen.insert((at, progress.clone())) {
                continue;
            }
            if self.missing != Some(at) {
                for (sequence, done) in self.sequences.iter().zip(&mut progress.0) {
                    *done += usize::from(sequence.get(*done) == Some(&instruction.event));
                }
                if BARRIERS.contains(&instruction.event) {
                    progress.1 = true;
                    met.insert(at);
                }
            }
            let next = function.code.range(at + 1..).next().map(|(&next, _)| next);
            let (target, onward) = match instruction.flow {
                Flow::Call(target) if self.entries.contains(&target) => (Some(target), None),
                Flow::Call(_) | Flow::Next => (None, Some(progress.clone())),
                Flow::Branch(target) => (Some(target), Some(progress.clone())),
                Flow::Jump(target) => (Some(target), None),
                Flow::Leave | Flow::Trap => (None, None),
            };
            waiting.extend(next.zip(onward));
            waiting.extend(target.map(|target| (target, progress.clone())));
            exits.extend((instruction.flow == Flow::Leave).then_some(progress));
        }
        exits
    }

    /// For a function that is as the cell says: its barriers, and which of the sequences it has.
    fn verdict(&self, function: &Function) -> Option<(BTreeSet<u64>, BTreeSet<usize>)> {
        let mut met = BTreeSet::new();
        let exits = self.walk(function, &mut met);
        let whole = |(done, _): &Progress| -> Vec<usize> {
            (0..done.len()).filter(|&index| done[index] == self.sequences[index].len()).collect()
        };
        let found = BTreeSet::from_iter(exits.iter().flat_map(whole));
        (!found.is_empty() && exits.iter().all(|exit| !exit.1 || !whole(exit).is_empty()))
            .then_some((met, found))
    }
}

/// The cells of each row of the table.
fn rows() -> impl Iterator<Item = [&'static str; 7]> {
    PAGE.lines().filter_map(|line| Vec::from_iter(line.split('|').map(str::trim)).try_into().ok()).skip(2)
}

/// Checks one cell for one back end, and says how many barriers it covers.
fn check_cell(
    functions: &BTreeMap<u64, Function>,
    back_end: &str,
    names: &'static str,
    cell: &str,
) -> Result<String, String> {
    let sequences: Vec<_> = cell.split(" or ").map(|sequence| sequence.split(", ").collect()).collect();
    let (mut found, mut instances, mut barriers, mut noticed) = (BTreeSet::new(), 0, 0, 0);
    let module = format!("nic::{back_end}::");
    // These only call the others.
    let wrappers = ["::traced::", "::ops::qp::post_send::"];
    let is_ours = |function: &&Function| {
        function.symbol.contains(&module) && !wrappers.iter().any(|path| function.symbol.contains(path))
    };
    let named =
        |name| functions.iter().filter(move |(_, function)| is_ours(function) && function.is_named(name));
    let entries = rows()
        .flat_map(|[_, _, _, names, ..]| names.split(", "))
        .flat_map(named)
        .map(|(&entry, _)| entry)
        .collect();
    for name in names.split(", ") {
        let named = Vec::from_iter(named(name).map(|(_, function)| function));
        named.first().ok_or(format!("there is no function {name}"))?;
        for function in named {
            let verdict = |missing| {
                Check { entries: &entries, sequences: sequences.clone(), missing }.verdict(function)
            };
            let (met, has) =
                verdict(None).ok_or(format!("{} has a path without: {cell}", function.symbol))?;
            noticed += met
                .iter()
                .filter(|&&barrier| verdict(Some(barrier)).is_none_or(|(_, left)| left != has))
                .count();
            (instances, barriers) = (instances + 1, barriers + met.len());
            found.extend(has);
        }
    }
    match (0..sequences.len()).find(|index| !found.contains(index)) {
        Some(absent) => Err(format!("no function has: {}", sequences[absent].join(", "))),
        None if noticed == 0 => Err("no missing barrier would be noticed".into()),
        None => Ok(format!(
            "{instances} functions; {noticed} of their {barriers} barriers are missed when taken out"
        )),
    }
}

fn main() -> ExitCode {
    let library = std::env::args_os().nth(1).expect("usage: ferroce-barriers LIBRARY");
    let (is_arm, functions) = listing::read(Path::new(&library));
    let mut status = ExitCode::SUCCESS;
    for [_, step, back_ends, names, x86, arm, _] in rows() {
        let cell = if is_arm { arm } else { x86 };
        for back_end in back_ends.split(", ").filter(|_| !cell.is_empty()) {
            let outcome = check_cell(&functions, back_end, names, cell).unwrap_or_else(|fault| {
                status = ExitCode::FAILURE;
                format!("FAILED: {fault}")
            });
            println!("{back_end}: {step}: {outcome}");
        }
    }
    status
}
