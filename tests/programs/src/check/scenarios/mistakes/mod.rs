//! The mistakes that users make, and what ferroce says about each.
//!
//! A message holds numbers that only this process knows, so these scenarios judge for themselves. They read their
//! own standard error. Through a stock provider they check only the errno.

/// What a message must hold, as format strings.
macro_rules! facts {
    ($($fact:literal),* $(,)?) => { &[$(format!($fact)),*] };
}

mod addresses;
mod completions;
mod objects;
mod output;
mod posts;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use crate::scenarios::network::{IPV4, gid_index, vector};

pub fn run(name: &str) -> io::Result<()> {
    let scenario = match name {
        "caps" => objects::caps,
        "container_gids" => addresses::container_gids,
        "cq_overrun" => completions::cq_overrun,
        "error_completions" => completions::bad_buffers,
        "failed_over_gid" => addresses::failed_over_gid,
        "locked_memory" => objects::locked_memory,
        "many_causes" => output::many_causes,
        "million_failures" => output::million_failures,
        "moved_gid" => addresses::moved_gid,
        "no_gids" => addresses::no_gids,
        "objects" => objects::misuse,
        "one_of_each" => return output::one_of_each(),
        "path_mtu" => completions::path_mtu,
        "refused_addresses" => addresses::refused,
        "refused_posts" => posts::refused,
        "required_grh" => addresses::required_grh,
        "rnr" => completions::no_receive,
        "transitions" => objects::transitions,
        "unreachable_peer" => completions::unreachable_peer,
        "wrong_gid" => addresses::wrong_gid,
        other => return Err(io::Error::other(format!("no mistake is named {other:?}"))),
    };
    std::panic::set_hook(Box::new(|panic| println!("{panic}")));
    let user = User::new()?;
    scenario(&user).inspect_err(|error| println!("{error}\n{}", user.read_printed()))?;
    user.expect_silence("the end");
    if user.has_failed.get() { Err(io::ErrorKind::InvalidData.into()) } else { Ok(()) }
}

#[derive(Clone, Copy, PartialEq)]
enum Nic {
    Hns,
    Mlx4,
    Mlx5,
    Rxe,
}

/// An open device, with this process's standard error for reading what the provider prints.
struct User {
    nic: Nic,
    context: Context,
    pd: Pd,
    memory: Mr,
    standard_error: RefCell<File>,
    has_failed: Cell<bool>,
}

impl User {
    fn new() -> io::Result<Self> {
        let file = tempfile::NamedTempFile::new()?;
        // SAFETY: both descriptors are open.
        check(unsafe { libc::dup2(file.as_raw_fd(), libc::STDERR_FILENO) }.min(0))?;
        let first = devices()?.into_iter().min_by_key(Device::name);
        let context = first.ok_or(io::ErrorKind::NotFound)?.open()?;
        let nic = match &context.name()[..4] {
            "hns_" => Nic::Hns,
            "mlx4" => Nic::Mlx4,
            "mlx5" => Nic::Mlx5,
            _ => Nic::Rxe,
        };
        note!("driven by ferroce", "{}", context.is_ferroce());
        let pd = context.alloc_pd()?;
        let memory = pd.register_new(8192, ALL_ACCESS)?;
        let standard_error = file.reopen()?.into();
        Ok(Self { nic, context, pd, memory, standard_error, has_failed: false.into() })
    }

    /// From the port's IPv4 address to itself. A request that is not answered fails soon.
    fn path(&self) -> io::Result<Path> {
        let address = vector(gid_index(&self.context, IPV4)?, IPV4);
        Ok(Path { address, retries: 1, rnr_retries: 1, ..self.context.path_by_gid(1, 0)? })
    }

    /// An RC QP in RESET, and its CQ.
    fn qp(&self) -> io::Result<(Qp, Cq)> {
        let cq = self.context.create_cq(16, None)?;
        let mut spec = QpSpec::new(IBV_QPT_RC, &cq);
        (spec.cap.max_send_wr, spec.cap.max_recv_wr, spec.cap.max_send_sge) = (8, 8, 2);
        Ok((self.pd.create_qp(&spec)?, cq))
    }

    /// Two RC QPs with their CQs, connected to each other, each by its own path.
    fn pair(&self, paths: [Path; 2]) -> io::Result<[(Qp, Cq); 2]> {
        let (near, far) = (self.qp()?, self.qp()?);
        near.0.connect(&paths[0], far.0.number())?;
        far.0.connect(&paths[1], near.0.number())?;
        Ok([near, far])
    }

    /// What the provider has printed since the last call.
    fn read_printed(&self) -> String {
        let mut text = String::new();
        self.standard_error.borrow_mut().read_to_string(&mut text).expect("standard error");
        let is_ours = |line: &&str| line.starts_with("ferroce: ") && !line.starts_with("ferroce: emulator");
        text.split_inclusive('\n').filter(is_ours).collect()
    }

    fn require(&self, holds: bool, complaint: impl std::fmt::Display) {
        if !holds {
            println!("WRONG: {complaint}");
            self.has_failed.set(true);
        }
    }

    /// Checks a failure, and its one explanation. That is printed at once, unless it `is_held_back`.
    fn expect_failure(&self, is_held_back: bool, outcome: &str, expected: &str, facts: &[String]) {
        let (printed, kept) = (self.read_printed(), last_explanation());
        print!(
            "\n{outcome}\n{}",
            if is_held_back { format!("held back: {kept}\n") } else { printed.clone() }
        );
        self.require(outcome == expected, format_args!("that should be {expected}"));
        if !self.context.is_ferroce() {
            return;
        }
        let lines: Vec<_> = printed.lines().map(|line| line["ferroce:".len()..].trim_start()).collect();
        let should_print = if is_held_back { "" } else { &kept };
        self.require(lines.join(" ") == should_print, format_args!("it should print {should_print:?}"));
        self.require(lines.len() <= 3, "it has more than three lines");
        for fact in facts {
            self.require(kept.contains(fact), format_args!("it lacks {fact:?}"));
        }
    }

    fn expect_printed(&self, outcome: String, expected: &str, facts: &[String]) {
        self.expect_failure(false, &outcome, expected, facts);
    }

    fn expect_held_back(&self, outcome: String, expected: &str, facts: &[String]) {
        self.expect_failure(true, &outcome, expected, facts);
    }

    fn expect_silence(&self, what: &str) {
        let printed = self.read_printed();
        self.require(printed.is_empty(), format_args!("{what} printed {printed:?}"));
    }
}

fn last_explanation() -> String {
    ferroce_tests::fixture::last_explanation().unwrap_or_default()
}

/// Waits for a completion, and gives its status.
fn status(cq: &Cq) -> io::Result<String> {
    Ok(status_text(cq.wait(1)?[0].status))
}
