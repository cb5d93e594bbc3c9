//! The scenarios of `ferroce-check`, held against what Linux does.

use std::{env, fs};

use crate::{Outcome, Provider, Setup, artefact, workspace};

/// The network in `tests/networks` that a scenario needs.
pub fn network_of(scenario: &str) -> &'static str {
    match scenario {
        "bindv6only" => "bindv6only",
        "bonding" | "failed_over_gid" => "bond",
        "bonding_with_mac" => "bond-with-mac",
        "container_gids" => "container",
        "infiniband" => "infiniband",
        "infiniband_with_grh" | "required_grh" => "infiniband-with-grh",
        _ => "plain",
    }
}

/// Defines a test for each scenario that runs on every kernel and NIC. Each calls `$check(name)`.
#[macro_export]
macro_rules! common_scenarios {
    ($check:expr) => {
        /// The cases that ferroce began from.
        mod founding {
            use super::*;
            $crate::scenario_tests!($check; no_grh ipv6_listener bindv6only bonding bonding_with_mac);
            $crate::scenario_tests!($check; sgid_after_bind newer_verbs);
        }
        $crate::scenario_tests!($check; objects failed_requests bind resolve connect reject channels peer_death);
        $crate::scenario_tests!($check; link_flap address_change mtu_change device_removal address_vectors);
    };
}

/// Defines a test for each mistake that every kernel and NIC can show. Each calls `$check(name)`.
#[macro_export]
macro_rules! common_mistakes {
    ($check:expr) => {
        $crate::scenario_tests!($check; refused_addresses wrong_gid moved_gid failed_over_gid);
        $crate::scenario_tests!($check; error_completions unreachable_peer path_mtu rnr cq_overrun);
        $crate::scenario_tests!($check; locked_memory caps transitions objects refused_posts);
    };
}

/// Defines a test for each name, which calls `$check(name)`.
#[macro_export]
macro_rules! scenario_tests {
    ($check:expr; $($name:ident)+) => {$(
        #[test]
        fn $name() {
            $check(stringify!($name));
        }
    )+};
}

/// The lines of a transcript that hold where `tags` apply.
fn expected_facts<'a>(transcript: &'a str, tags: &[String]) -> Vec<&'a str> {
    let label = |fact: &'a str| fact.split(": ").next();
    let mut facts = Vec::new();
    for line in transcript.lines().filter(|line| !line.starts_with('#')) {
        match line.strip_prefix('[').and_then(|rest| rest.split_once("] ")) {
            None => facts.push(line),
            Some((wanted, fact)) if wanted.split(' ').any(|tag| tags.contains(&tag.into())) => {
                facts.pop_if(|usual| label(usual) == label(fact));
                facts.push(fact);
            }
            Some(_) => {}
        }
    }
    facts
}

impl Setup {
    /// Runs a scenario, and asserts that it prints `tests/transcripts/NAME.txt`.
    ///
    /// There, a line that starts with `#` is a comment. One that starts with `[TAG TAG…]` is expected only where
    /// a tag applies, and then replaces the line before it if that has the same label. The tags are `rxe` and the
    /// kernel's version, or `emulated` and the model; and each of those with `/stock` or `/ferroce`.
    #[track_caller]
    pub fn assert_scenario(&self, name: &str) -> Outcome {
        let places = match &self.model {
            Some(model) => ["emulated".to_owned(), model.clone()],
            None => ["rxe".to_owned(), env::var("IN_VM").expect("run under tools/in-vm")],
        };
        let tags = places.map(|place| [format!("{place}/{:?}", self.provider).to_lowercase(), place]);
        let file = workspace().join(format!("tests/transcripts/{name}.txt"));
        let transcript = fs::read_to_string(file).expect("a transcript");
        let outcome = self.check(&format!("scenario {name}")).wait();
        let mut observed = outcome.stdout.lines();
        let differences: Vec<_> = expected_facts(&transcript, tags.as_flattened())
            .into_iter()
            .map(|fact| (fact, observed.next().unwrap_or("nothing")))
            .filter(|(fact, seen)| fact != seen)
            .map(|(fact, seen)| format!("expected {fact}\nobserved {seen}\n"))
            .collect();
        assert!(differences.is_empty() && observed.next().is_none(), "\n{}{outcome}", differences.concat());
        outcome.assert_served();
        outcome
    }

    /// Makes a mistake at the default level of `FERROCE_LOG`. The scenario checks each errno and message itself.
    #[track_caller]
    pub fn assert_mistake(&self, name: &str, launcher: &[&str]) {
        let program = artefact("ferroce-check");
        let line = launcher.iter().copied().chain([program.to_str().expect("text"), "mistake", name]);
        let outcome = self.clone().env("FERROCE_LOG", "").spawn(line).wait();
        let driven = format!("driven by ferroce: {}", self.provider == Provider::Ferroce);
        println!("{}", outcome.assert_success().assert_prints(&driven).stdout);
    }
}
