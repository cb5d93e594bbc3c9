//! The table in `docs/verbs.md`, held against what `ferroce-check features` finds.

use std::fs;

use crate::{Provider, Setup, workspace};

/// What `ferroce-check features` says of a verb that came after the release in use.
const TOO_NEW: &str = "not in this libibverbs";

/// Each row's name, and its cell under this heading.
fn column(heading: &str) -> Vec<(String, String)> {
    let page = fs::read_to_string(workspace().join("docs/verbs.md")).expect("the page");
    let table = page.lines().skip_while(|line| !line.starts_with("| Verbs |"));
    let mut rows = table
        .take_while(|line| line.starts_with('|'))
        .map(|line| line.trim_matches('|').split('|').map(str::trim).collect::<Vec<_>>());
    let index = rows.next().and_then(|headings| headings.iter().position(|&name| name == heading));
    let index = index.unwrap_or_else(|| panic!("the table has no column {heading}"));
    rows.skip(1).map(|cells| (cells[0].to_owned(), cells[index].to_owned())).collect()
}

impl Setup {
    /// Asserts that the table's column is true of this release of Linux. For the stock provider, that means
    /// only that nothing works there which the table denies of ferroce.
    ///
    /// A cell that reads `A; 6.1: B` is `B` on Linux 6.1, and `A` on later ones.
    #[track_caller]
    pub fn assert_verbs_table(&self, heading: &str, linux: &str) {
        let outcome = self.check("features").wait();
        let found: Vec<_> =
            outcome.assert_served().stdout.lines().flat_map(|line| line.rsplit_once(": ")).collect();
        let stated = column(heading);
        assert!(found.iter().map(|row| row.0).eq(stated.iter().map(|row| &row.0)), "other rows: {outcome}");
        let mut wrong = Vec::new();
        for ((name, cell), (_, seen)) in stated.iter().zip(found) {
            let expected = match cell.split_once("; 6.1: ") {
                Some((newer, older)) => [newer, older][usize::from(linux == "6.1")],
                None => cell,
            };
            let excused = match self.provider {
                Provider::Stock => seen != "yes",
                Provider::Ferroce => seen == TOO_NEW && self.rdma_core.prefix().is_none(),
            };
            if seen != expected && !excused {
                wrong.push(format!("{name}: the table says {expected:?}, but it is {seen:?}\n"));
            }
        }
        assert!(wrong.is_empty(), "\n{}{outcome}", wrong.concat());
    }
}
