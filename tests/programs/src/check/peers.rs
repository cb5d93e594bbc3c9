//! A receiver that starts its own senders, and checks every message that it gets from them.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ferroce_tests::fixture::{Fixture, Options, Work};
use ferroce_tests::{CROSS_PROCESS_CALLS, Filter};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

const SLOTS: u64 = 64;
const SLOT_BYTES: usize = 8192;

/// The message with this number. Some are short enough to travel inside a CQE.
fn message(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat([1, 4, 9, SLOT_BYTES / 8][number as usize % 4])
}

/// One end of a connection to another process.
struct End {
    fixture: Fixture,
    qp: Qp,
}

impl End {
    fn new(context: &Context) -> io::Result<Self> {
        let mut fixture = Fixture::on(
            context,
            Options { memory_bytes: SLOTS as usize * SLOT_BYTES, ..Default::default() },
        )?;
        fixture.path.timeout = 8;
        Ok(Self { qp: fixture.pd.create_qp(&fixture.spec(IBV_QPT_RC))?, fixture })
    }

    /// Swaps QP numbers with the other end, and connects.
    fn meet(&self, mut from: impl BufRead, mut to: impl Write) -> io::Result<()> {
        writeln!(to, "{}", self.qp.number())?;
        let mut line = String::new();
        from.read_line(&mut line)?;
        self.qp.connect(&self.fixture.path, line.trim().parse().map_err(io::Error::other)?)?;
        writeln!(to, "connected")?;
        from.read_line(&mut line).map(drop)
    }

    fn offer(&self, number: u64) -> io::Result<()> {
        let slot = self.fixture.memory.sge((number % SLOTS) as usize * SLOT_BYTES, SLOT_BYTES);
        Ok(self.qp.post_recv(&mut RecvWr::new(number, &[slot]))?)
    }
}

fn send_for_ever() -> io::Result<()> {
    let end = End::new(&Context::open_first()?)?;
    end.meet(io::stdin().lock(), io::stdout())?;
    for number in 0.. {
        let bytes = message(number);
        end.fixture.memory.write(0, &bytes);
        end.qp.post_send(&mut SendWr::new(number, Op::Send, &[end.fixture.memory.sge(0, bytes.len())]))?;
        assert_eq!(end.fixture.send_cq.wait(1)?[0].status, IBV_WC_SUCCESS);
    }
    Ok(())
}

/// Reads an address and an rkey from standard input, and writes there until a write fails: all ones, then all twos.
fn write_until_refused() -> io::Result<()> {
    let end = End::new(&Context::open_first()?)?;
    end.meet(io::stdin().lock(), io::stdout())?;
    let mut numbers = io::stdin().lines().map_while(Result::ok).flat_map(|line| line.parse::<u64>());
    let mut number = || numbers.next().ok_or(io::ErrorKind::UnexpectedEof);
    let target = Remote { address: number()?, rkey: number()? as u32 };
    let length = end.fixture.memory.size();
    let sources = end.fixture.pd.register_new(2 * length, 0)?;
    sources.write(0, &[vec![1; length], vec![2; length]].concat());
    for offset in [0, length].into_iter().cycle() {
        end.qp.post_send(&mut SendWr::new(0, Op::Write(target), &[sources.sge(offset, length)]))?;
        if end.fixture.send_cq.wait(1)?[0].status != IBV_WC_SUCCESS {
            break;
        }
    }
    Ok(())
}

/// A sender, and our end of its connection.
struct Peer {
    process: Child,
    end: End,
    received: u64,
}

impl Peer {
    fn start(context: &Context) -> io::Result<Self> {
        let peer = Self::connected(context, "send")?;
        (0..SLOTS).try_for_each(|number| peer.end.offer(number)).map(|()| peer)
    }

    /// Starts a peer in this role, and posts no receive for it.
    fn connected(context: &Context, role: &str) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let process = command.args(["peers", role]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut peer = Self { process, end: End::new(context)?, received: 0 };
        let (from, to) =
            (peer.process.stdout.as_mut().expect("a pipe"), peer.process.stdin.as_mut().expect("a pipe"));
        peer.end.meet(BufReader::new(from), to).map(|()| peer)
    }

    /// Checks and replaces the receives that have completed.
    fn listen(&mut self) -> io::Result<()> {
        let mut completions = [ibv_wc::default(); SLOTS as usize];
        let count = self.end.fixture.send_cq.poll(&mut completions)?;
        for wc in &completions[..count] {
            let bytes =
                self.end.fixture.memory.read((wc.wr_id % SLOTS) as usize * SLOT_BYTES, wc.byte_len as usize);
            assert_eq!((wc.status, wc.wr_id, bytes), (IBV_WC_SUCCESS, self.received, message(self.received)));
            self.end.offer(self.received + SLOTS)?;
            self.received += 1;
        }
        Ok(())
    }

    /// Kills the sender. A request must then time out, and each receive complete once, in order.
    fn outlive(mut self) -> io::Result<()> {
        self.process.kill()?;
        self.process.wait()?;
        self.end.qp.post_send(&mut SendWr::new(u64::MAX, Op::Send, &[]))?;
        let (sends, receives): (Vec<ibv_wc>, _) =
            self.end.fixture.send_cq.wait(SLOTS as usize + 1)?.iter().partition(|wc| wc.wr_id == u64::MAX);
        assert_eq!(sends[0].status, IBV_WC_RETRY_EXC_ERR);
        for (number, wc) in (self.received..).zip(&receives) {
            let bytes =
                || self.end.fixture.memory.read((number % SLOTS) as usize * SLOT_BYTES, wc.byte_len as usize);
            assert!(
                wc.wr_id == number && (wc.status == IBV_WC_WR_FLUSH_ERR || bytes() == message(number)),
                "{number}"
            );
        }
        assert_eq!(self.end.fixture.send_cq.poll(&mut [ibv_wc::default()])?, 0);
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn survive() -> io::Result<()> {
    const PEERS: u64 = 40;
    let context = Context::open_first()?;
    for round in 0..PEERS {
        let mut peer = Peer::start(&context)?;
        while peer.received < 20 {
            peer.listen()?;
        }
        let start = Instant::now();
        while start.elapsed() < Duration::from_micros(round * 37) {
            peer.listen()?;
        }
        peer.outlive()?;
    }
    println!("survived {PEERS} peers");
    Ok(())
}

fn many_senders() -> io::Result<()> {
    let context = Context::open_first()?;
    let mut peers = (0..16).map(|_| Peer::start(&context)).collect::<io::Result<Vec<_>>>()?;
    while peers.iter().any(|peer| peer.received < 1000) {
        peers.iter_mut().try_for_each(Peer::listen)?;
    }
    println!("heard {} peers", peers.len());
    Ok(())
}

/// Polls busily, and then waits in `ibv_next_poll`, which the emulator does not see.
fn wait_in_next_poll() -> io::Result<()> {
    const ROUNDS: u64 = 20;
    let mut peer = Peer::connected(&Context::open_first()?, "send")?;
    for round in 0..ROUNDS {
        let end = &peer.end;
        for _ in 0..100 {
            assert!(end.fixture.send_cq.start_poll()?.is_none());
        }
        end.offer(2 * round)?;
        let mut poll = std::iter::repeat_with(|| end.fixture.send_cq.start_poll())
            .find_map(Result::transpose)
            .expect("no end")?;
        end.offer(2 * round + 1)?;
        while !poll.advance()? {}
        assert_eq!((poll.status(), poll.wr_id()), (IBV_WC_SUCCESS, 2 * round + 1));
        peer.received += 2;
    }
    println!("got {} messages", peer.received);
    Ok(())
}

/// Takes its memory away from a peer that is busy writing to it, in each way in turn. No byte may land after that.
fn revoke() -> io::Result<()> {
    const ROUNDS: usize = 30;
    let context = Context::open_first()?;
    for round in 0..ROUNDS {
        let mut peer = Peer::connected(&context, "write")?;
        let End { qp, fixture: Fixture { pd, send_cq: cq, memory, .. } } = &peer.end;
        let region = pd.register(memory, ALL_ACCESS | IBV_ACCESS_MW_BIND)?;
        let (window, length) = (pd.alloc_mw(IBV_MW_TYPE_2)?, memory.size());
        let (rkey, access) = (window.rkey() ^ 1, IBV_ACCESS_REMOTE_WRITE);
        let binding =
            Binding { window, rkey, region: region.clone(), offset: 0, length: length as _, access };
        let run = |op| {
            qp.post_send(&mut SendWr::new(0, op, &[]))?;
            io::Result::Ok(cq.wait(1)?[0].status)
        };
        assert_eq!(run(Op::Bind(&binding))?, IBV_WC_SUCCESS);
        writeln!(peer.process.stdin.as_mut().expect("a pipe"), "{}\n{rkey}", region.remote(0).address)?;
        while memory.read(0, 1) == [0] {}
        match round % 3 {
            0 => qp.set_state(IBV_QPS_ERR)?,
            1 => assert_eq!(run(Op::LocalInvalidate(rkey))?, IBV_WC_SUCCESS),
            _ => assert_eq!(run(Op::LocalInvalidate(region.rkey()))?, IBV_WC_MW_BIND_ERR),
        }
        memory.write(length - 1, &[3]);
        assert!(peer.process.wait()?.success());
        assert_eq!(memory.read(length - 1, 1), [3], "round {round}");
    }
    println!("revoked {ROUNDS} times");
    Ok(())
}

/// Reads and writes memory that a peer is busy writing to. Each read must find the bytes of a single write.
fn overlap() -> io::Result<()> {
    const ROUNDS: usize = 300;
    let mut peer = Peer::connected(&Context::open_first()?, "write")?;
    let fixture = &peer.end.fixture;
    let (qp, target, length) = (fixture.loopback(), fixture.memory.remote(0), fixture.memory.size());
    let source = fixture.pd.register_new(length, 0)?;
    source.write(0, &vec![3; length]);
    writeln!(peer.process.stdin.as_mut().expect("a pipe"), "{}\n{}", target.address, target.rkey)?;
    while fixture.memory.read(0, 1) == [0] {}
    for round in 0..ROUNDS {
        // Page faults make the read slow, so that a write which ran beside it would overtake it.
        let sink = fixture.pd.register_new(length, ALL_ACCESS | IBV_ACCESS_ON_DEMAND)?;
        for (op, region) in [(Op::Write(target), &source), (Op::Read(target), &sink)] {
            assert_eq!(fixture.run(&qp, Work::new(0, op, &[region.sge(0, length)])).status, IBV_WC_SUCCESS);
        }
        let found = sink.read(0, length);
        assert!(found[1..] == found[..length - 1], "round {round} read a mixture");
    }
    println!("read {ROUNDS} whole writes");
    Ok(())
}

/// Waits for the last byte of a peer's first write, as `ib_write_lat` does. All the others must be there by then.
fn last_byte() -> io::Result<()> {
    const ROUNDS: usize = 20;
    let context = Context::open_first()?;
    for round in 0..ROUNDS {
        let mut peer = Peer::connected(&context, "write")?;
        let memory = &peer.end.fixture.memory;
        let (target, length) = (memory.remote(0), memory.size());
        writeln!(peer.process.stdin.as_mut().expect("a pipe"), "{}\n{}", target.address, target.rkey)?;
        while memory.read(length - 1, 1) == [0] {}
        // The nearest bytes first: they would be the last to arrive.
        for start in [length - 256, 0] {
            assert!(!memory.read(start, length - start).contains(&0), "round {round}");
        }
    }
    println!("saw {ROUNDS} whole writes");
    Ok(())
}

/// Forks children that each join the fabric and stay, until one is refused.
fn process_limit() -> io::Result<()> {
    let ((mut answers, mut answer), (mut lifeline, alive)) = (io::pipe()?, io::pipe()?);
    for joined in 0.. {
        // SAFETY: this process has one thread.
        if unsafe { libc::fork() } == 0 {
            drop(alive);
            answer
                .write_all(&[std::fs::exists("/dev/infiniband/uverbs0").is_ok_and(|found| found).into()])?;
            return lifeline.read(&mut [0]).map(drop);
        }
        let mut found = [0];
        answers.read_exact(&mut found)?;
        if found == [0] {
            println!("{joined} joined");
            break;
        }
    }
    Ok(())
}

pub fn run(role: &str) -> io::Result<()> {
    match role {
        "send" => send_for_ever(),
        "write" => write_until_refused(),
        "revoke" => revoke(),
        "overlap" => overlap(),
        "last-byte" => last_byte(),
        "survive" => survive(),
        "survive-confined" => {
            Filter::denying(&CROSS_PROCESS_CALLS).install()?;
            survive()
        }
        "many-senders" => many_senders(),
        "wait-in-next-poll" => wait_in_next_poll(),
        "process-limit" => process_limit(),
        _ => Err(io::Error::other(
            "usage: ferroce-check peers survive|survive-confined|many-senders|wait-in-next-poll|revoke|overlap|last-byte|process-limit",
        )),
    }
}
