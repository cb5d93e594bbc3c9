//! The cases, one for each transport and operation.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, ensure};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use serde::{Deserialize, Serialize};

use super::link::Transport::{Rc, RcWithSrq, Uc, Ud, Xrc};
use super::link::{Api, HALF, Link, Loopback, Request, Transport, Unsupported, optional};
use super::traffic::Transfer::*;
use super::traffic::{ListSpec, Traffic, Transfer};

/// Bits of `device_cap_flags_ex`, from Linux's `ib_user_verbs.h`.
const HAS_FLUSH: u64 = 1 << 38;
const HAS_ATOMIC_WRITE: u64 = 1 << 40;

#[derive(Clone, Copy)]
enum Work {
    /// A transfer in every size and layout.
    Data(Transfer),
    WindowOfType1,
    /// The window is invalidated by a local request, or by a send from the peer.
    WindowOfType2 {
        locally: bool,
    },
    AtomicWrite,
    Flush,
    Event,
    Resize,
    Stop,
}

pub struct Case {
    pub name: &'static str,
    transport: Transport,
    work: Work,
}

const fn case(name: &'static str, transport: Transport, work: Work) -> Case {
    Case { name, transport, work }
}

pub const CASES: &[Case] = &[
    case("RC send", Rc, Work::Data(Send)),
    case("RC send with immediate", Rc, Work::Data(SendImmediate)),
    case("RC write", Rc, Work::Data(Write)),
    case("RC write with immediate", Rc, Work::Data(WriteImmediate)),
    case("RC read", Rc, Work::Data(Read)),
    case("RC compare and swap", Rc, Work::Data(CompareSwap)),
    case("RC fetch and add", Rc, Work::Data(FetchAdd)),
    case("RC window of type 1", Rc, Work::WindowOfType1),
    case("RC bind, local invalidate", Rc, Work::WindowOfType2 { locally: true }),
    case("RC bind, send with invalidate", Rc, Work::WindowOfType2 { locally: false }),
    case("RC atomic write", Rc, Work::AtomicWrite),
    case("RC flush", Rc, Work::Flush),
    case("SRQ send", RcWithSrq, Work::Data(Send)),
    case("SRQ write with immediate", RcWithSrq, Work::Data(WriteImmediate)),
    case("UC send", Uc, Work::Data(Send)),
    case("UC send with immediate", Uc, Work::Data(SendImmediate)),
    case("UC write", Uc, Work::Data(Write)),
    case("UC write with immediate", Uc, Work::Data(WriteImmediate)),
    case("UD send", Ud, Work::Data(Send)),
    case("UD send with immediate", Ud, Work::Data(SendImmediate)),
    case("XRC send", Xrc, Work::Data(Send)),
    case("XRC send with immediate", Xrc, Work::Data(SendImmediate)),
    case("XRC write", Xrc, Work::Data(Write)),
    case("XRC write with immediate", Xrc, Work::Data(WriteImmediate)),
    case("XRC read", Xrc, Work::Data(Read)),
    case("XRC compare and swap", Xrc, Work::Data(CompareSwap)),
    case("XRC fetch and add", Xrc, Work::Data(FetchAdd)),
    case("completion events", Rc, Work::Event),
    case("resizing a CQ", Rc, Work::Resize),
    case("flushing a stopped QP", Rc, Work::Stop),
];

/// The result of one case. A fault's text has only fixed words, numbers and errno values, so it names no host.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "snake_case")]
pub enum Outcome {
    Passed { seen: BTreeSet<String> },
    Failed { fault: String },
    Unsupported,
    NotRun,
}

impl Case {
    pub fn run(&self, port: &Loopback, api: Api) -> Outcome {
        match self.attempt(port, api) {
            Ok(seen) => Outcome::Passed { seen },
            Err(error) if error.is::<Unsupported>() => Outcome::Unsupported,
            Err(error) => Outcome::Failed { fault: format!("{error:#}") },
        }
    }

    fn attempt(&self, port: &Loopback, api: Api) -> Result<BTreeSet<String>> {
        let (device, newer) = (&port.device.orig_attr, port.device.device_cap_flags_ex);
        let windows = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;
        let (is_claimed, operations) = match self.work {
            Work::Data(it) => (!it.is_atomic() || device.atomic_cap != IBV_ATOMIC_NONE, it.codes().0),
            Work::WindowOfType1 => (device.device_cap_flags & IBV_DEVICE_MEM_WINDOW != 0, windows),
            Work::WindowOfType2 { .. } => (
                device.device_cap_flags & (IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B)
                    != 0,
                windows | IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV,
            ),
            // Only `ibv_wr_*` has atomic write and flush.
            Work::AtomicWrite => {
                (newer & HAS_ATOMIC_WRITE != 0 && api == Api::Extended, IBV_QP_EX_WITH_ATOMIC_WRITE)
            }
            Work::Flush => (newer & HAS_FLUSH != 0 && api == Api::Extended, IBV_QP_EX_WITH_FLUSH | windows),
            Work::Event | Work::Resize | Work::Stop => (true, IBV_QP_EX_WITH_SEND),
        };
        ensure!(is_claimed, Unsupported);
        let mut traffic = Traffic::new(Link::new(port, self.transport, api, operations)?);
        match self.work {
            Work::Data(transfer) => traffic
                .list_specs(transfer)
                .into_iter()
                .try_for_each(|spec| traffic.exchange(transfer, spec).context(spec)),
            Work::WindowOfType1 => window(&mut traffic, IBV_MW_TYPE_1, false),
            Work::WindowOfType2 { locally } => window(&mut traffic, IBV_MW_TYPE_2, locally),
            Work::AtomicWrite => atomic_write(&mut traffic),
            Work::Flush => flush(&mut traffic),
            Work::Event => events(&mut traffic),
            Work::Resize => resize(&mut traffic),
            Work::Stop => stop(&mut traffic),
        }?;
        Ok(traffic.seen)
    }
}

/// Binds a window twice, and moves data through it. One of type 2 binds again only if it has been invalidated.
fn window(traffic: &mut Traffic, kind: ibv_mw_type, locally: bool) -> Result<()> {
    let (port, owner) = (traffic.link.port, traffic.link.receiver.clone());
    let window = optional("ibv_alloc_mw", port.pd.alloc_mw(kind))?;
    let region =
        port.pd.register(&port.memory, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND).context("ibv_reg_mr")?;
    let access = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    let mut binding = Binding { rkey: window.rkey(), window, region, offset: HALF, length: 4096, access };
    let post = |traffic: &mut Traffic, op: Op<'_>| {
        let request = Request { id: traffic.ids.start, op, sges: Vec::new(), flags: IBV_SEND_SIGNALED };
        traffic.link.post(&owner, &[request])
    };
    for _ in 0..2 {
        traffic.begin(1);
        if kind == IBV_MW_TYPE_1 {
            owner.bind_mw(traffic.ids.start, IBV_SEND_SIGNALED, &binding).context("ibv_bind_mw")?;
            binding.rkey = binding.window.rkey();
        } else {
            // As `ibv_inc_rkey`.
            binding.rkey = binding.rkey & !0xff | binding.rkey.wrapping_add(1) & 0xff;
            post(traffic, Op::Bind(&binding))?;
            // SAFETY: the window is live, and for this type the program keeps its key up to date.
            unsafe { (*binding.window.raw()).rkey = binding.rkey };
        }
        traffic.sent(&owner, IBV_WC_BIND_MW).context("binding")?;
        traffic.rkey = binding.rkey;
        traffic.exchange(Write, ListSpec::SMALL)?;
        traffic.exchange(Read, ListSpec::SMALL)?;
        if locally {
            traffic.begin(1);
            post(traffic, Op::LocalInvalidate(binding.rkey))?;
            traffic.sent(&owner, IBV_WC_LOCAL_INV).context("invalidating")?;
        } else if kind == IBV_MW_TYPE_2 {
            traffic.exchange(SendInvalidate, ListSpec::SMALL)?;
        }
    }
    Ok(())
}

/// Posts one request, which `build` begins, and waits for it.
fn post_extended(
    traffic: &mut Traffic,
    opcode: ibv_wc_opcode,
    build: impl FnOnce(*mut ibv_qp_ex) -> Option<()>,
) -> Result<()> {
    let qp = traffic.link.sender.extended()?;
    let batch = qp.start();
    // SAFETY: this thread holds the batch.
    unsafe { ((*qp.raw()).wr_id, (*qp.raw()).wr_flags) = (traffic.ids.start, IBV_SEND_SIGNALED) };
    build(qp.raw()).context("the QP lacks an operation that it was created with")?;
    batch.complete().context("ibv_wr_complete")?;
    traffic.sent(&traffic.link.sender, opcode)?;
    traffic.check_memory()
}

fn atomic_write(traffic: &mut Traffic) -> Result<()> {
    let (value, Remote { address, rkey }) = (*b"ferroce!", traffic.link.port.memory.remote(HALF));
    traffic.begin(1);
    traffic.expected[HALF..][..8].copy_from_slice(&value);
    // SAFETY: the QP was created with this operation, which reads 8 bytes.
    post_extended(traffic, IBV_WC_ATOMIC_WRITE, |qp| unsafe {
        (*qp).wr_atomic_write.map(|write| write(qp, rkey, address, value.as_ptr().cast()))
    })
}

fn flush(traffic: &mut Traffic) -> Result<()> {
    let (port, access) = (traffic.link.port, traffic.link.port.path.access | IBV_ACCESS_FLUSH_GLOBAL);
    let region = port.pd.register(&port.memory, access).context("ibv_reg_mr")?;
    let rights = ibv_qp_attr { qp_access_flags: access, ..Default::default() };
    traffic.link.receiver.modify(&rights, IBV_QP_ACCESS_FLAGS).context("ibv_modify_qp")?;
    traffic.exchange(Write, ListSpec::SMALL)?;
    let Remote { address, rkey } = region.remote(HALF);
    traffic.begin(1);
    // SAFETY: the QP was created with this operation.
    post_extended(traffic, IBV_WC_FLUSH, |qp| unsafe {
        (*qp)
            .wr_flush
            .map(|flush| flush(qp, rkey, address, 64, IBV_FLUSH_GLOBAL as u8, IBV_FLUSH_RANGE as u8))
    })
}

/// Arms a CQ so often that the NIC's arm sequence number wraps.
fn events(traffic: &mut Traffic) -> Result<()> {
    let (cq, channel) = (traffic.link.receives.0.clone(), traffic.link.channel.clone());
    for _ in 0..6 {
        cq.arm(false).context("ibv_req_notify_cq")?;
        traffic.start(Send, ListSpec::SMALL)?;
        ensure!(channel.event(traffic.link.port.patience)? == Some(cq.raw()), "an armed CQ gave no event");
        traffic.sent(&traffic.link.sender, IBV_WC_SEND)?;
        traffic.received(Send, ListSpec::SMALL)?;
        traffic.check_memory()?;
    }
    Ok(())
}

/// Completions wait in the CQ while it grows, and while it shrinks.
fn resize(traffic: &mut Traffic) -> Result<()> {
    let spec = ListSpec { requests: 13, ..ListSpec::SMALL };
    for entries in [200, 40, 100] {
        traffic.start(Send, spec)?;
        traffic.sent(&traffic.link.sender, IBV_WC_SEND)?;
        let resized = traffic.link.receives.0.resize(entries);
        if entries == 200 { optional("ibv_resize_cq", resized) } else { resized.context("ibv_resize_cq") }?;
        traffic.received(Send, spec)?;
        traffic.check_memory()?;
    }
    Ok(())
}

/// Flushes a QP. A flush is the only error completion that leaves nothing in the kernel's log.
fn stop(traffic: &mut Traffic) -> Result<()> {
    traffic.exchange(Send, ListSpec::SMALL)?;
    traffic.begin(5);
    let link = &traffic.link;
    traffic.ids.clone().try_for_each(|id| link.post_receive(id, &[link.port.memory.sge(HALF, 8)]))?;
    link.receiver.set_state(IBV_QPS_ERR).context("ibv_modify_qp")?;
    link.receives.expect("receive", traffic.ids.clone(), IBV_WC_WR_FLUSH_ERR)?;
    traffic.check_memory()
}
