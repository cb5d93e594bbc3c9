//! Holds the disassembly of a `libferroce.so` to the table in `docs/barriers.md`.

mod listing;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::ExitCode;

use listing::{BARRIERS, Flow, Function};

const PAGE: &str = include_str!("../../../../docs/barriers.md");

/// How far a path has got through each sequence of a cell, and whether it has met a barrier.
type Progress = (Vec<usize>, bool);

struct Check<'a> {
    functions: &'a BTreeMap<u64, Function>,
    sequences: Vec<Vec<&'a str>>,
    /// The address of a barrier to overlook.
    missing: Option<u64>,
}

impl Check<'_> {
    /// The function at `address`, if it is a part of some back end's doorbell.
    fn helper(&self, address: u64) -> Option<&Function> {
        let is_helper = |function: &&Function| {
            ["Doorbell>::", "Sends>::"].iter().any(|owner| function.symbol.contains(owner))
        };
        self.functions.get(&address).filter(is_helper)
    }

    /// The progress with which each path leaves a function. Notes the barriers that they pass in `met`.
    fn walk(&self, function: &Function, start: Progress, met: &mut BTreeSet<u64>) -> BTreeSet<Progress> {
        let (mut exits, mut seen) = (BTreeSet::new(), BTreeSet::new());
        let mut waiting = Vec::from_iter(function.code.keys().next().map(|&entry| (entry, start)));
        while let Some((at, mut progress)) = waiting.pop() {
            let Some(instruction) = function.code.get(&at) else {
                exits.extend(self.enter(at, progress, met));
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
                Flow::Next => (None, [progress.clone()].into()),
                Flow::Branch(target) => (Some(target), [progress.clone()].into()),
                Flow::Jump(target) => (Some(target), BTreeSet::new()),
                Flow::Call(target) => (None, self.enter(target, progress.clone(), met)),
                Flow::Leave | Flow::Trap => (None, BTreeSet::new()),
            };
            waiting.extend(onward.into_iter().filter_map(|progress| Some((next?, progress))));
            waiting.extend(target.map(|target| (target, progress.clone())));
            exits.extend((instruction.flow == Flow::Leave).then_some(progress));
        }
        exits
    }

    fn enter(&self, address: u64, progress: Progress, met: &mut BTreeSet<u64>) -> BTreeSet<Progress> {
        match self.helper(address) {
            Some(helper) => self.walk(helper, progress, met),
            None => [progress].into(),
        }
    }

    /// For a function that is as the cell says: its barriers, and which of the sequences it has.
    fn verdict(&self, function: &Function) -> Option<(BTreeSet<u64>, BTreeSet<usize>)> {
        let mut met = BTreeSet::new();
        let exits = self.walk(function, (vec![0; self.sequences.len()], false), &mut met);
        let whole = |(done, _): &Progress| -> Vec<usize> {
            (0..done.len()).filter(|&index| done[index] == self.sequences[index].len()).collect()
        };
        let found = BTreeSet::from_iter(exits.iter().flat_map(whole));
        (!found.is_empty() && exits.iter().all(|exit| !exit.1 || !whole(exit).is_empty()))
            .then_some((met, found))
    }
}

/// Checks one cell for one back end, and says how many barriers it covers.
fn check_cell(
    functions: &BTreeMap<u64, Function>,
    back_end: &str,
    names: &str,
    cell: &str,
) -> Result<String, String> {
    let sequences: Vec<_> = cell.split(" or ").map(|sequence| sequence.split(", ").collect()).collect();
    let (mut found, mut instances, mut barriers, mut noticed) = (BTreeSet::new(), 0, 0, 0);
    let module = format!("nic::{back_end}::");
    // The tracing functions only call the others.
    let is_ours =
        |function: &&Function| function.symbol.contains(&module) && !function.symbol.contains("::traced::");
    for name in names.split(", ") {
        let named =
            Vec::from_iter(functions.values().filter(is_ours).filter(|function| function.name() == name));
        named.first().ok_or(format!("there is no function {name}"))?;
        for function in named {
            let verdict =
                |missing| Check { functions, sequences: sequences.clone(), missing }.verdict(function);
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
    let cells =
        |line: &'static str| <[&str; 7]>::try_from(Vec::from_iter(line.split('|').map(str::trim))).ok();
    let mut status = ExitCode::SUCCESS;
    for [_, step, back_ends, names, x86, arm, _] in PAGE.lines().filter_map(cells).skip(2) {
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
