//! A connected pair whose rings end at a guard page.

use std::ffi::c_void;
use std::io::Result;
use std::ptr::null_mut;
use std::sync::Mutex;

use ferroce_verbs::abi::*;
use ferroce_verbs::*;

pub const SOURCE: usize = 0;
pub const TARGET: usize = 8192;
const UNTOUCHED: u8 = 0xee;
const GRH_BYTES: usize = 40;

/// How a check is run.
#[derive(Clone, Copy)]
pub struct Style {
    pub kind: ibv_qp_type,
    /// Through `ibv_wr_*` and `ibv_start_poll`.
    pub extended: bool,
}

/// What the queues are like.
pub struct Shape {
    pub cap: ibv_qp_cap,
    pub cq_entries: u32,
    pub cq_flags: u32,
    /// The size of an SRQ that takes the receives.
    pub shared: Option<u32>,
}

impl Default for Shape {
    fn default() -> Self {
        let cap = ibv_qp_cap {
            max_send_wr: 8,
            max_recv_wr: 8,
            max_send_sge: 14,
            max_recv_sge: 3,
            max_inline_data: 220,
        };
        Self { cap, cq_entries: 63, cq_flags: 0, shared: None }
    }
}

pub struct Link {
    pub pd: Pd,
    pub path: Path,
    pub spec: QpSpec,
    pub cq: CqEx,
    pub mr: Mr,
    pub from: Qp,
    pub to: Qp,
    ah: Option<Ah>,
    extended: bool,
}

/// A request, for either API.
#[derive(Clone)]
pub struct Work {
    pub id: u64,
    pub op: Op<'static>,
    pub pieces: Vec<Sge>,
    pub flags: u32,
}

pub fn pattern(length: usize, salt: usize) -> Vec<u8> {
    (0..length).map(|index| ((index * 7 + salt * 13) % 233) as u8).collect()
}

static GUARDED: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());

unsafe extern "C" fn guarded(_: *mut ibv_pd, _: *mut c_void, bytes: usize, _: usize, _: u64) -> *mut c_void {
    // SAFETY: no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let bytes = bytes.next_multiple_of(page);
    let Ok(buffer) = Buffer::new(bytes + page) else { return null_mut() };
    // SAFETY: the last page of a mapping that nothing uses yet.
    assert_eq!(unsafe { libc::mprotect(buffer.at(bytes, page).cast(), page, libc::PROT_NONE) }, 0);
    let start = buffer.at(0, 0).cast();
    GUARDED.lock().expect("no panic while allocating").push(buffer);
    start
}

unsafe extern "C" fn release(_: *mut ibv_pd, _: *mut c_void, start: *mut c_void, _: u64) {
    GUARDED.lock().expect("no panic while allocating").retain(|buffer| buffer.at(0, 0).cast() != start);
}

fn guarding_domain(context: &Context) -> Result<Pd> {
    let (pd, alloc) = (context.alloc_pd()?, context.extended().alloc_parent_domain.expect("parent domains"));
    let mut wanted = ibv_parent_domain_init_attr {
        pd: pd.raw(),
        comp_mask: IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS,
        alloc: Some(guarded),
        free: Some(release),
        ..Default::default()
    };
    // SAFETY: a constructor and its destructor.
    unsafe { Handle::adopt(alloc(context.raw(), &mut wanted), library()?.ibv_dealloc_pd, || vec![pd.keep()]) }
}

impl Link {
    pub fn new(style: Style) -> Result<Self> {
        Self::shaped(style, Shape::default())
    }

    pub fn shaped(Style { kind, extended }: Style, shape: Shape) -> Result<Self> {
        let context = Context::open_first()?;
        let (pd, path) = (guarding_domain(&context)?, context.local_path(1)?);
        let cq = context.create_cq_ex(&CqSpec {
            entries: shape.cq_entries,
            fields: IBV_WC_STANDARD_FLAGS,
            flags: shape.cq_flags,
            parent_domain: Some(pd.clone()),
            channel: None,
        })?;
        let spec = QpSpec {
            cap: shape.cap,
            srq: shape.shared.map(|size| pd.create_srq(size, shape.cap.max_recv_sge)).transpose()?,
            // Only with every request signaled does ConnectX return read data in the CQE by default.
            signal_all: true,
            ..QpSpec::new(kind, &cq).with_builder()
        };
        let (from, to) = pd.connected_pair(&spec, &path)?;
        let ah = (kind == IBV_QPT_UD).then(|| pd.create_ah(&path.address)).transpose()?;
        Ok(Self { mr: pd.register_new(2 * TARGET, ALL_ACCESS)?, pd, path, spec, cq, from, to, ah, extended })
    }

    /// `count` pieces that make up `length` bytes at `offset`.
    pub fn pieces(&self, offset: usize, length: usize, count: usize) -> Vec<Sge> {
        let cut = |index: usize| length * index / count;
        (0..count).map(|index| self.mr.sge(offset + cut(index), cut(index + 1) - cut(index))).collect()
    }

    /// A write of eight bytes.
    pub fn write(&self, id: u64) -> Work {
        Work { id, op: Op::Write(self.mr.remote(TARGET)), pieces: self.pieces(SOURCE, 8, 1), flags: 0 }
    }

    pub fn post(&self, op: Op<'static>, pieces: Vec<Sge>, flags: u32) -> Result<()> {
        self.post_on(&self.from, &[Work { id: 1, op, pieces, flags }])
    }

    /// Through `ibv_wr_*`, one piece goes to the setter for one, and any other number to that for a list.
    pub fn post_on(&self, qp: &Qp, list: &[Work]) -> Result<()> {
        if !self.extended {
            let requests = list.iter().map(|Work { id, op, pieces, flags }| {
                let request = SendWr::new(*id, *op, pieces).flags(*flags);
                self.ah.as_ref().map_or(request, |ah| request.to(ah, self.to.number(), QKEY))
            });
            return Ok(qp.post_send(link(&mut requests.collect::<Vec<_>>()))?);
        }
        let mut batch = qp.extended()?.start();
        for Work { id, op, pieces, flags } in list {
            batch.request(*id, flags & !IBV_SEND_INLINE, *op);
            self.ah.iter().for_each(|ah| _ = batch.to(ah, self.to.number(), QKEY));
            match (flags & IBV_SEND_INLINE != 0, &pieces[..]) {
                (true, &[piece]) => batch.inline(piece),
                (true, pieces) => batch.inline_list(pieces),
                (false, &[piece]) => batch.sge(piece),
                (false, pieces) => batch.sge_list(pieces),
            };
        }
        batch.complete()
    }

    /// Posts a receive for `qp`, to the SRQ if there is one.
    pub fn receive(&self, qp: &Qp, id: u64, room: &[Sge]) -> Result<()> {
        let mut request = RecvWr::new(id, room);
        Ok(match &self.spec.srq {
            Some(srq) => srq.post_recv(&mut request),
            None => qp.post_recv(&mut request),
        }?)
    }

    /// The next completions, as they come.
    pub fn wait(&self, count: usize) -> Result<Vec<ibv_wc>> {
        if self.extended { self.cq.wait_ex(count) } else { self.cq.wait(count) }
    }

    /// The next completions, all successful, in the order of their ids.
    pub fn completions(&self, count: usize) -> Result<Vec<ibv_wc>> {
        let mut all = self.wait(count)?;
        all.iter().for_each(|wc| assert_eq!(wc.status, IBV_WC_SUCCESS, "{}", status_text(wc.status)));
        all.sort_by_key(|wc| wc.wr_id);
        Ok(all)
    }

    #[track_caller]
    pub fn assert_idle(&self) {
        assert_eq!(self.cq.poll(&mut [ibv_wc::default()]), Ok(0), "a completion too many");
    }

    /// How much of a receive comes before the message.
    pub fn header(&self) -> usize {
        if self.ah.is_some() { GRH_BYTES } else { 0 }
    }

    /// Checks that `transfer` moves exactly `length` new bytes to `skipped` bytes into the target.
    pub fn moves(
        &self,
        length: usize,
        skipped: usize,
        salt: usize,
        transfer: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut bytes = pattern(length, salt);
        self.mr.write(SOURCE, &bytes);
        self.mr.write(TARGET, &vec![UNTOUCHED; skipped + length + 64]);
        transfer()?;
        bytes.extend([UNTOUCHED; 64]);
        assert_eq!(self.mr.read(TARGET + skipped, length + 64), bytes, "{length} bytes, at step {salt}");
        Ok(())
    }

    /// Sends a message in `count` pieces, checks its arrival, and gives the receive's completion.
    pub fn send(
        &self,
        op: Op<'static>,
        length: usize,
        count: usize,
        flags: u32,
        salt: usize,
    ) -> Result<ibv_wc> {
        let mut received = ibv_wc::default();
        self.moves(length, self.header(), salt, || {
            let room = [self.mr.sge(TARGET, 5), self.mr.sge(TARGET + 5, 30), self.mr.sge(TARGET + 35, 2000)];
            self.receive(&self.to, 2, &room)?;
            self.post(op, self.pieces(SOURCE, length, count), flags)?;
            let both = self.completions(2)?;
            assert_eq!((both[0].wr_id, both[0].opcode, both[1].wr_id), (1, IBV_WC_SEND, 2));
            assert_eq!((both[1].opcode, both[1].byte_len as usize), (IBV_WC_RECV, self.header() + length));
            received = both[1];
            Ok(())
        })?;
        Ok(received)
    }

    /// Sends `count` messages as one list, each from a place and to a place of its own, and checks them.
    pub fn send_list(&self, count: usize, length: usize, flags: u32) -> Result<()> {
        let (stride, bytes) = (self.header() + length, pattern(count + length, count));
        let sink = self.pd.register_new(count * stride, ALL_ACCESS)?;
        self.mr.write(SOURCE, &bytes);
        let mut list = Vec::new();
        for index in 0..count {
            self.receive(&self.to, 2, &[sink.sge(index * stride, stride)])?;
            list.push(Work { id: 1, op: Op::Send, pieces: self.pieces(SOURCE + index, length, 1), flags });
        }
        self.post_on(&self.from, &list)?;
        self.completions(2 * count)?;
        for index in 0..count {
            let message = sink.read(index * stride + self.header(), length);
            assert_eq!(message, bytes[index..][..length], "message {index} of {count}, of {length} bytes");
        }
        Ok(())
    }
}
