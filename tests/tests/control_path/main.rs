//! The control path answers as that of rdma-core 65 does, but for what `docs/differences.md` lists.

mod newer_verbs;
mod queue_sizes;

use std::path::PathBuf;

use ferroce_tests::{Provider, RdmaCore, Setup, compile, scratch};
use tempfile::TempDir;

const MODELS: [&str; 4] = ["cx5", "cx3", "hip08", "hip09"];
const DIFFERENCES: &str = include_str!("../../../docs/differences.md");

/// A C program of this directory, built against rdma-core 65.
struct Program {
    path: PathBuf,
    _directory: TempDir,
}

impl Program {
    /// None if that release is not installed.
    fn new(name: &str) -> Option<Self> {
        let (prefix, directory) = (RdmaCore::oracle().prefix()?, scratch());
        let prefix = prefix.display();
        let places = [
            format!("-I{prefix}/include"),
            format!("-L{prefix}/lib"),
            format!("-Wl,-rpath-link,{prefix}/lib"),
        ];
        // With -rdynamic, the providers call the program's `ioctl`, if it has one.
        let flags =
            Vec::from_iter(places.iter().map(String::as_str).chain(["-rdynamic", "-libverbs", "-ldl"]));
        let path = compile(&format!("tests/tests/control_path/{name}.c"), directory.path(), &flags);
        Some(Self { path, _directory: directory })
    }

    /// Checks that the program succeeds, and returns what it printed.
    fn run(&self, model: &str, provider: Provider, arguments: &[&str]) -> String {
        let setup = Setup::emulated(model).provider(provider).rdma_core(RdmaCore::oracle());
        let argv = [self.path.as_os_str()].into_iter().chain(arguments.iter().map(AsRef::as_ref));
        let outcome = setup.spawn(argv).wait();
        assert_eq!(outcome.stderr.contains("driven by ferroce"), provider == Provider::Ferroce, "{outcome}");
        outcome.assert_success().stdout.clone()
    }

    /// Each line of a run on the stock provider, with the same line of a run on ferroce.
    fn line_pairs(&self, model: &str, arguments: &[&str]) -> Vec<(String, String)> {
        let [stock, ours] =
            [Provider::Stock, Provider::Ferroce].map(|provider| self.run(model, provider, arguments));
        assert_eq!(stock.lines().count(), ours.lines().count(), "stock:\n{stock}\nferroce:\n{ours}");
        stock.lines().map(String::from).zip(ours.lines().map(String::from)).collect()
    }
}

#[track_caller]
fn assert_listed(difference: &str) {
    assert!(DIFFERENCES.contains(&format!("| `{difference}` |")), "docs/differences.md lacks `{difference}`");
}

#[test]
fn a_wrong_handle_or_context_destroys_nothing() {
    let Some(program) = Program::new("handles") else { return };
    for model in MODELS {
        let pairs = program.line_pairs(model, &[]);
        assert!(pairs.len() >= 5 && pairs.iter().all(|(stock, ours)| stock == ours), "{model}: {pairs:#?}");
    }
}

#[test]
fn rings_are_written_before_they_are_pinned_and_freed_ones_come_back() {
    let Some(program) = Program::new("ring_memory") else { return };
    for model in ["cx5", "cx3", "hip09"] {
        assert!(program.run(model, Provider::Ferroce, &[]).contains("that are left"));
    }
}
