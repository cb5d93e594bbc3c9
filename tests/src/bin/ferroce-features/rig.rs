//! A device, and a pair of QPs on it that move checked data.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// The size of a [`Link`]'s buffers.
pub const ROOM: usize = 8192;
/// A message that no NIC puts into a CQE or a receive WQE, and that takes several packets.
pub const LONG: usize = 4400;
/// One that they all may.
pub const SHORT: usize = 16;

/// Bytes that differ from those of every earlier call, and are never zero.
pub fn fresh(length: usize) -> Vec<u8> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    let call = CALLS.fetch_add(1, Relaxed) as usize;
    (0..length).map(|index| ((index * 7 + call) % 251) as u8 + 1).collect()
}

/// A function that older releases of libibverbs lack.
pub fn present<F>(function: Option<F>) -> io::Result<F> {
    function.ok_or_else(|| io::Error::other("not in this libibverbs"))
}

/// Waits for `count` completions, which must be successes, and gives them in the order of their `wr_id`s.
#[track_caller]
pub fn successes(cq: &Cq, count: usize) -> Vec<ibv_wc> {
    let mut completions = cq.wait(count).expect("completions");
    completions.sort_by_key(|completion| completion.wr_id);
    for completion in &completions {
        assert_eq!(status_text(completion.status), "success", "request {}", completion.wr_id);
    }
    completions
}

pub struct Rig {
    pub context: Context,
    pub attributes: ibv_device_attr_ex,
    pub pd: Pd,
    pub cq: Cq,
    pub path: Path,
}

impl Rig {
    pub fn open() -> io::Result<Self> {
        let context = Context::open_first()?;
        let (attributes, path) = (context.query_device_ex()?, context.local_path(1)?);
        Ok(Self { pd: context.alloc_pd()?, cq: context.create_cq(64, None)?, attributes, path, context })
    }

    pub fn spec(&self, kind: ibv_qp_type) -> QpSpec {
        QpSpec::new(kind, &self.cq)
    }

    /// Two RC QPs.
    pub fn link(&self) -> io::Result<Link> {
        self.link_in(&self.pd, &self.spec(IBV_QPT_RC))
    }

    pub fn link_in(&self, pd: &Pd, spec: &QpSpec) -> io::Result<Link> {
        Link::new(pd, pd.connected_pair(spec, &self.path)?, &spec.send_cq)
    }

    /// Waits for the device's next event, which must be of this kind.
    #[track_caller]
    pub fn expect_event(&self, kind: ibv_event_type) -> io::Result<ibv_async_event> {
        let event = self.context.async_event(PATIENCE)?.expect("an event");
        assert_eq!(event.event_type, kind);
        Ok(event)
    }
}

/// Registered memory, as requests name it.
#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    pub lkey: u32,
    pub rkey: u32,
}

impl Place {
    pub fn new(region: &Handle<ibv_mr>, address: u64) -> Self {
        // SAFETY: a live region.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region.raw() };
        Self { address, lkey, rkey }
    }

    pub fn sge(self, length: usize) -> Sge {
        // SAFETY: no request here is inline, and only `Link::reach` says when data may come in a CQE.
        unsafe { Sge::from_raw(ibv_sge { addr: self.address, length: length as u32, lkey: self.lkey }) }
    }
}

/// A requester `a` with the memory `near`, and its responder `b` with `far`.
pub struct Link {
    pub a: Qp,
    pub b: Qp,
    pub cq: Cq,
    pub near: Mr,
    pub far: Mr,
}

impl Link {
    pub fn new(pd: &Pd, (a, b): (Qp, Qp), cq: &Cq) -> io::Result<Self> {
        let (near, far) = (pd.register_new(ROOM, ALL_ACCESS)?, pd.register_new(ROOM, ALL_ACCESS)?);
        Ok(Self { a, b, cq: cq.clone(), near, far })
    }

    /// Fills the start of `near` anew.
    pub fn load(&self, length: usize) -> (Vec<u8>, [Sge; 1]) {
        let bytes = fresh(length);
        self.near.write(0, &bytes);
        (bytes, [self.near.sge(0, length)])
    }

    /// Runs a request that consumes no receive, and says how it ended.
    pub fn attempt(&self, op: Op, pieces: &[Sge]) -> io::Result<ibv_wc_status> {
        self.a.post_send(&mut SendWr::new(1, op, pieces))?;
        Ok(self.cq.wait(1)?[0].status)
    }

    #[track_caller]
    pub fn run(&self, op: Op, pieces: &[Sge]) -> io::Result<()> {
        assert_eq!(status_text(self.attempt(op, pieces)?), "success", "{op:?}");
        Ok(())
    }

    /// Posts a send, whose `wr_id` is `id + 1`, and its receive, whose is `id`.
    pub fn post_message(&self, id: u64, op: Op, from: &[Sge], to: &[Sge]) -> io::Result<()> {
        self.b.post_recv(&mut RecvWr::new(id, to))?;
        Ok(self.a.post_send(&mut SendWr::new(id + 1, op, from))?)
    }

    /// Sends a message, and gives the receiver's completion.
    #[track_caller]
    pub fn send(&self, op: Op, from: &[Sge], to: &[Sge]) -> io::Result<ibv_wc> {
        self.post_message(0, op, from, to).map(|()| successes(&self.cq, 2)[0])
    }

    /// Sends a short and a long message from `near` to `far`.
    #[track_caller]
    pub fn exchange(&self) -> io::Result<()> {
        for length in [SHORT, LONG] {
            let (bytes, source) = self.load(length);
            assert_eq!(self.send(Op::Send, &source, &[self.far.sge(0, ROOM)])?.byte_len, length as u32);
            assert!(self.far.read(0, length) == bytes, "a send of {length} bytes");
        }
        Ok(())
    }

    /// Writes to `target`, whose first bytes `contents` gives, and reads them back.
    #[track_caller]
    pub fn write_and_read(&self, target: Remote, contents: &dyn Fn(usize) -> Vec<u8>) -> io::Result<()> {
        for length in [SHORT, LONG] {
            let (bytes, source) = self.load(length);
            self.run(Op::Write(target), &source)?;
            self.run(Op::Read(target), &self.load(length).1)?;
            assert!(contents(length) == bytes, "a write of {length} bytes");
            assert!(self.near.read(0, length) == bytes, "a read of {length} bytes");
        }
        Ok(())
    }

    /// Uses both keys of a place in both directions.
    ///
    /// Data in a CQE is copied to the SGE's address, which here need not be one of the CPU's.
    #[track_caller]
    pub fn reach(&self, place: Place, contents: &dyn Fn(usize) -> Vec<u8>) -> io::Result<()> {
        self.write_and_read(Remote { address: place.address, rkey: place.rkey }, contents)?;
        let never_in_cqe = std::env::var("MLX5_SCATTER_TO_CQE").as_deref() == Ok("0");
        for length in [LONG].into_iter().chain(never_in_cqe.then_some(SHORT)) {
            let (bytes, source) = self.load(length);
            self.send(Op::Send, &source, &[place.sge(length)])?;
            assert!(contents(length) == bytes, "a receive of {length} bytes");
            self.send(Op::Send, &[place.sge(length)], &[self.far.sge(0, length)])?;
            assert!(self.far.read(0, length) == bytes, "a send of {length} bytes");
        }
        Ok(())
    }

    /// The same for a region that names `buffer` by `address`.
    #[track_caller]
    pub fn reach_buffer(&self, region: &Handle<ibv_mr>, address: u64, buffer: &Buffer) -> io::Result<()> {
        self.reach(Place::new(region, address), &|length| buffer.read(0, length))
    }

    /// Checks that the responder refuses a write, which ends the connection.
    #[track_caller]
    pub fn expect_no_access(self, target: Remote) -> io::Result<()> {
        let status = self.attempt(Op::Write(target), &self.load(SHORT).1)?;
        assert_eq!(status_text(status), "remote access error");
        Ok(())
    }
}
