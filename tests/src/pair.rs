//! A server and its client, as two processes.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{Outcome, Running, Setup, reserve_two_cores};

/// A TCP port that nothing uses now. It is below those that Linux gives to clients, which could take it before its server
/// starts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || {
        10_000
            + (std::process::id().wrapping_mul(499).wrapping_add(TAKEN.fetch_add(1, Relaxed)) % 20_000) as u16
    };
    let is_free = |&port: &u16| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    std::iter::repeat_with(next).take(1000).find(is_free).expect("a free port")
}

/// Connecting to find out would use up the server's only `accept`.
fn listens_on_tcp(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string).any(|table| {
        table.lines().any(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[1].ends_with(&suffix) && fields[3] == LISTEN
        })
    })
}

impl Running {
    /// Waits until something listens on this TCP port.
    #[track_caller]
    pub fn wait_for_listener(&mut self, port: u16) {
        assert!(self.wait_until(|_| listens_on_tcp(port)), "never listened: {}", self.outcome());
    }
}

/// What both ends did.
#[derive(Debug)]
pub struct Pair {
    /// The end that listened.
    pub server: Outcome,
    /// The end that connected.
    pub client: Outcome,
}

impl Pair {
    /// Waits for both. Once one has failed, the other is stopped: it might wait for ever.
    pub fn wait(mut server: Running, mut client: Running) -> Self {
        let failed = |end: &mut Running| end.has_ended() && !end.outcome().succeeded();
        client.wait_until(|_| failed(&mut server));
        server.wait_until(|_| failed(&mut client));
        Self { server: server.outcome(), client: client.outcome() }
    }

    /// Asserts that both succeeded, each through its setup's provider.
    #[track_caller]
    pub fn assert_served(&self) -> &Self {
        let Self { server, client } = self;
        assert!(server.succeeded() && client.succeeded(), "SERVER {server}\nCLIENT {client}");
        server.assert_provider();
        client.assert_provider();
        self
    }
}

impl Setup {
    /// Runs a program that meets its peer over TCP, as the pingpongs and perftest do: the server gets
    /// `-p PORT` added, and the client `-p PORT 127.0.0.1`.
    pub fn pair(&self, line: &str) -> Pair {
        self.pair_with(self, line)
    }

    /// [`Self::pair`], with this setup for the server and a clone of it for the client.
    pub fn pair_with(&self, client: &Setup, line: &str) -> Pair {
        let _cores = reserve_two_cores();
        self.pair_on_any_core(client, line)
    }

    /// [`Self::pair_with`] without waiting for free cores, for programs that exchange only a few messages.
    pub fn pair_on_any_core(&self, client: &Setup, line: &str) -> Pair {
        let port = free_port();
        let line = format!("{line} -p {port}");
        Pair::wait(self.start_server(&line, port), client.spawn(line.split_whitespace().chain(["127.0.0.1"])))
    }

    /// Starts a server, and waits until it listens on this TCP port.
    pub fn start_server(&self, line: &str, port: u16) -> Running {
        let mut server = self.spawn(line.split_whitespace());
        server.wait_for_listener(port);
        server
    }

    /// Whether an rdma_cm id is listening on this setup's fabric or kernel.
    pub fn has_listener(&self) -> bool {
        if self.model.is_some() {
            return self.ferroce(&format!("fabric --fabric {} show", self.fabric())).prints("listening");
        }
        let mut command = self.command("rdma");
        command.args(["resource", "show", "cm_id"]);
        self.start(command).wait().assert_success().prints("state LISTEN")
    }

    /// Starts a server, and waits until it listens through rdma_cm.
    pub fn start_listener(&self, line: &str) -> Running {
        let mut server = self.spawn(line.split_whitespace());
        assert!(server.wait_until(|_| self.has_listener()), "never listened: {}", server.outcome());
        server
    }

    /// Runs a server in this setup and a client in another, which meet through rdma_cm.
    pub fn cm_pair(&self, server_line: &str, client: &Setup, client_line: &str) -> Pair {
        let _cores = reserve_two_cores();
        Pair::wait(self.start_listener(server_line), client.spawn(client_line.split_whitespace()))
    }
}
