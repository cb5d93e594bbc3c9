//! Why a request completed with an error.

use std::fmt::{self, Display, Formatter, Write};

use ferroce_verbs_abi::*;

use super::memory::MemoryAccess;
use super::names::{OPCODES, STATUSES, mtu_bytes};
use super::path::Route;
use super::transition::mtu_above_port;
use super::{Moment, explain_noted};
use crate::device::{Device, Object};
use crate::queue::Opcodes;
use crate::report::{Causes, FailedCompletion, Failure, Level, WqeFacts, count, last, list, tell};

/// No NIC has more in one request.
pub(super) const MOST_SGES: usize = 128;

/// Notes an error completion and the `sges` of its WQE, and explains it if its cause may be new.
#[inline(always)]
pub fn failed(device: &Device, completion: FailedCompletion, sges: impl Iterator<Item = ibv_sge>) {
    /// By status. When thousands of connections fail, each with keys of its own, only the first few are looked into.
    static CAUSES: [Causes<8>; 32] = [const { Causes::new() }; 32];
    let key = last::note(
        device,
        #[inline(always)]
        |noted| {
            noted.failure = Some(Failure::Completion(completion));
            noted.sges.clear();
            if noted.sges.try_reserve(MOST_SGES).is_ok() {
                sges.take(MOST_SGES).for_each(|sge| noted.sges.push(sge));
            }
            cause(&completion, &noted.sges)
        },
    );
    if key.is_some_and(|key| CAUSES[completion.status as usize % CAUSES.len()].wants(key)) {
        explain_noted(device, Moment::AtOnce);
    }
}

/// Notes an error completion of a kind that has been looked into, for a program that asks.
#[inline(always)]
pub fn repeated(device: &Device, completion: FailedCompletion) {
    last::note(
        device,
        #[inline(always)]
        |noted| {
            noted.failure = Some(Failure::Completion(completion));
            noted.sges.clear();
        },
    );
}

/// What tells two failures of one status apart, without a search or a system call.
#[inline(always)]
fn cause(completion: &FailedCompletion, sges: &[ibv_sge]) -> u64 {
    let wqe = completion.wqe.unwrap_or_default();
    let detail = match completion.status {
        IBV_WC_RETRY_EXC_ERR => {
            let path = completion.qp.map_or([0; 2], |qp| [qp.sgid_index, qp.hop_limit]);
            u32::from_le_bytes([path[0], path[1], completion.is_first.into(), 0])
        }
        IBV_WC_REM_ACCESS_ERR => wqe.remote.map_or(0, |(_, rkey)| rkey),
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_QP_OP_ERR | IBV_WC_LOC_LEN_ERR | IBV_WC_WR_FLUSH_ERR => {
            sges.iter().fold(0, |all: u32, sge| all.rotate_left(5) ^ sge.lkey)
        }
        _ => 0,
    };
    u64::from(wqe.opcode.map_or(0, |opcode| opcode + 1)) << 32 | u64::from(detail)
}

/// Explains a CQE that answers no request of ours.
#[cold]
pub fn unknown(device: &Device) {
    let why = "a CQE names a QP or a request that this CQ does not serve, and is dropped";
    tell(Level::Warn, format_args!("{}: {why}. Its ring may have been overwritten.", device.name));
}

/// A work request as its WQE tells it.
#[derive(Clone, Copy)]
pub(super) struct Wqe<'a> {
    pub facts: &'a WqeFacts,
    pub sges: &'a [ibv_sge],
}

impl Wqe<'_> {
    /// The length of its data.
    fn bytes(self) -> u64 {
        self.facts.inline.map_or_else(|| self.sges.iter().map(|sge| u64::from(sge.length)).sum(), u64::from)
    }
}

impl Display for Wqe<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let WqeFacts { opcode, wr_id, inline, remote, .. } = *self.facts;
        match opcode {
            Some(opcode) => write!(out, "{}", OPCODES.of(opcode))?,
            None => write!(out, "receive")?,
        }
        write!(out, " (wr_id {wr_id:#x})")?;
        if opcode.is_some_and(|opcode| Opcodes::WINDOW.has(opcode)) {
            return Ok(());
        }
        write!(out, " of {}", count(self.bytes(), "byte"))?;
        match self.sges {
            [] if inline.is_some() => write!(out, " inline")?,
            [] => {}
            [sge] => write!(out, ", local {:#x} lkey {:#x}", sge.addr, sge.lkey)?,
            several => {
                write!(out, ", local [")?;
                let show = |&ibv_sge { addr, length, lkey }| {
                    fmt::from_fn(move |out| write!(out, "{length} at {addr:#x} lkey {lkey:#x}"))
                };
                list(out, &mut several.iter().map(show))?;
                write!(out, "]")?;
            }
        }
        remote.map_or(Ok(()), |(address, rkey)| write!(out, ", remote {address:#x} rkey {rkey:#x}"))
    }
}

/// All that is known of a failure.
struct Inquiry<'a> {
    device: &'a Device,
    completion: &'a FailedCompletion,
    request: Option<Wqe<'a>>,
    /// The QP's attributes and path, if it is connected.
    connection: Option<(&'a ibv_qp_attr, Route<'a>)>,
}

/// The attributes of a connected QP, unless it has been destroyed since.
#[inline(never)]
fn query_connection(device: &Device, completion: &FailedCompletion) -> Option<ibv_qp_attr> {
    let qp = completion.qp?.identity;
    (qp.qp_type != IBV_QPT_UD && device.registry.lock().has_qp(qp.handle, qp.number)).then_some(())?;
    let wanted =
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    device.kernel.query_qp(qp.handle, wanted).ok().map(|(attributes, _)| attributes)
}

#[inline(never)]
pub(super) fn explain(device: &Device, completion: &FailedCompletion, sges: &[ibv_sge]) {
    let FailedCompletion { qpn: qp_num, wr_id, status, vendor_err, .. } = *completion;
    let (request, attributes) =
        (completion.wqe.as_ref().map(|facts| Wqe { facts, sges }), query_connection(device, completion));
    let connection = attributes
        .as_ref()
        .and_then(|attributes| Some((attributes, Route::of(device, &attributes.ah_attr)?)));
    let failure = Inquiry { device, completion, request, connection };

    let what = fmt::from_fn(|out| {
        write!(out, "{}", device.name)?;
        if let Some((attributes, _)) = failure.connection {
            write!(out, " port {}", attributes.ah_attr.port_num)?;
        }
        write!(out, ": QP {qp_num:#x}: {} (status {status}", STATUSES.of(status))?;
        if vendor_err != 0 {
            write!(out, ", vendor code {vendor_err:#x}")?;
        }
        match request {
            Some(request) => write!(out, "): {request}")?,
            None => write!(out, "): wr_id {wr_id:#x}")?,
        }
        match &failure.connection {
            Some((attributes, route)) => {
                write!(out, "; peer QP {:#x} at {}.", attributes.dest_qp_num, route.peer())
            }
            None => write!(out, "."),
        }
    });
    let why = fmt::from_fn(|out| match status {
        IBV_WC_RETRY_EXC_ERR => failure.unanswered(out),
        _ => failure.cause(status, out).and_then(|()| failure.mtu(out)),
    });
    // A flush usually has its cause in another completion or an event. Soft-RoCE may report a bad key as one.
    let is_news = status != IBV_WC_WR_FLUSH_ERR
        || request.is_some_and(|it| it.facts.opcode.is_some()) && failure.local_miss().is_some();
    tell(if is_news { Level::Warn } else { Level::Info }, format_args!("{what}\n{why}"));
}

impl Inquiry<'_> {
    fn opcode_is(&self, these: Opcodes) -> bool {
        self.request.and_then(|request| request.facts.opcode).is_some_and(|opcode| these.has(opcode))
    }

    fn is_receive(&self) -> bool {
        self.request.is_some_and(|request| request.facts.opcode.is_none())
    }

    /// The first of the request's own buffers that its key does not cover.
    fn local_miss(&self) -> Option<impl Display> {
        let is_written = self.is_receive() || self.opcode_is(Opcodes::READ.and(Opcodes::ATOMIC));
        let (needs, pd) = (if is_written { IBV_ACCESS_LOCAL_WRITE } else { 0 }, self.completion.qp?.pd);
        let (index, miss) = self.request?.sges.iter().enumerate().find_map(|(index, sge)| {
            let access = MemoryAccess {
                address: sge.addr,
                length: sge.length.into(),
                key: sge.lkey,
                remote: false,
                needs,
                pd,
            };
            Some((index, access.miss(self.device)?))
        })?;
        Some(fmt::from_fn(move |out| write!(out, "In SGE {index}, {miss}.")))
    }

    /// The right that the request needs of the peer, and its name.
    fn remote_right(&self) -> (u32, &'static str) {
        if self.opcode_is(Opcodes::READ) {
            (IBV_ACCESS_REMOTE_READ, "IBV_ACCESS_REMOTE_READ")
        } else if self.opcode_is(Opcodes::ATOMIC) {
            (IBV_ACCESS_REMOTE_ATOMIC, "IBV_ACCESS_REMOTE_ATOMIC")
        } else if self.opcode_is(Opcodes::WRITE) {
            (IBV_ACCESS_REMOTE_WRITE, "IBV_ACCESS_REMOTE_WRITE")
        } else {
            (0, "the remote access right")
        }
    }

    /// How the request misses the peer's regions, which we know if the peer is a QP of this context.
    fn remote_miss(&self) -> Option<impl Display> {
        let (attributes, _) = self.connection.as_ref().filter(|(_, route)| route.is_loopback())?;
        let pd = self.device.registry.lock().all.iter().find_map(|object| match *object {
            Object::Qp { number, pd, .. } if number == attributes.dest_qp_num => pd,
            _ => None,
        });
        let ((address, key), length) = (self.request?.facts.remote?, self.request?.bytes());
        MemoryAccess { address, length, key, remote: true, needs: self.remote_right().0, pd: Some(pd?) }
            .miss(self.device)
    }

    fn cause(&self, status: ibv_wc_status, out: &mut Formatter<'_>) -> fmt::Result {
        if self.completion.is_undeliverable {
            return write!(
                out,
                "The NIC returned the data inside the CQE, and the CPU cannot reach its region: a dma-buf, or one that \
                 was imported or deregistered. Register such regions before creating the QP, or set \
                 MLX5_SCATTER_TO_CQE=0."
            );
        }
        let may_be_local = matches!(
            status,
            IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_QP_OP_ERR | IBV_WC_LOC_LEN_ERR | IBV_WC_WR_FLUSH_ERR
        );
        if let Some(miss) = self.local_miss().filter(|_| may_be_local) {
            return miss.fmt(out);
        }
        let (right, bytes) = (self.remote_right().1, self.request.map_or(0, Wqe::bytes));
        let is_send = self.opcode_is(Opcodes::SEND.and(Opcodes::SEND_INVALIDATE));
        match status {
            // Soft-RoCE gives the last of these.
            IBV_WC_LOC_LEN_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_LOC_QP_OP_ERR if self.is_receive() => {
                write!(
                    out,
                    "The message that arrived is probably longer than this receive's {}{}. Post larger receives.",
                    count(bytes, "byte"),
                    if self.connection.is_none() { ", of which a datagram's header takes 40" } else { "" }
                )
            }
            IBV_WC_LOC_LEN_ERR => write!(
                out,
                "A send cannot be longer than the port's max_msg_sz, nor a datagram than its MTU, and an atomic has \
                 8 bytes. A receive must hold the whole message."
            ),
            IBV_WC_LOC_PROT_ERR => write!(
                out,
                "The NIC could not use a local buffer. Its lkey may be wrong or stale, it may lie outside its region, \
                 or its pages may be gone."
            ),
            IBV_WC_REM_ACCESS_ERR => match self.remote_miss() {
                Some(miss) => write!(out, "At the peer, which is this process, {miss}."),
                None => write!(
                    out,
                    "The peer refused the access. Possible causes: the rkey is wrong or its region deregistered; the \
                     range passes that region's end; the region, or the peer's qp_access_flags, lacks {right}."
                ),
            },
            IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR if is_send => write!(
                out,
                "The peer could not receive it. Possible causes: its receive is shorter than {}, or has a bad lkey; \
                 the two QPs differ in path_mtu. The peer's own completion tells which.",
                count(bytes, "byte")
            ),
            IBV_WC_REM_INV_REQ_ERR => match self.request.and_then(|request| request.facts.remote) {
                Some((address, _)) if self.opcode_is(Opcodes::ATOMIC) && !address.is_multiple_of(8) => {
                    write!(out, "The remote address of an atomic must be a multiple of 8.")
                }
                _ => write!(
                    out,
                    "The peer found it invalid. Possible causes: its qp_access_flags lacks {right}; its \
                     max_dest_rd_atomic is below this QP's max_rd_atomic; the two QPs differ in path_mtu."
                ),
            },
            IBV_WC_REM_OP_ERR => {
                write!(out, "The peer failed to carry it out. Its own completion or event says why.")
            }
            IBV_WC_RNR_RETRY_EXC_ERR => {
                write!(out, "The peer had no receive posted")?;
                if let Some((attributes, _)) = self.connection {
                    write!(out, ", and rnr_retry is {}", attributes.rnr_retry)?;
                }
                write!(out, ". Post receives there first, or set rnr_retry to 7, which waits for ever.")
            }
            IBV_WC_MW_BIND_ERR => write!(
                out,
                "Possible causes: the region lacks IBV_ACCESS_MW_BIND; the range is outside it; window, region and QP \
                 are not in one protection domain; a type 2 window is still bound."
            ),
            IBV_WC_LOC_ACCESS_ERR => write!(
                out,
                "The peer's RDMA_WRITE_WITH_IMM had a wrong rkey or range, or lacked IBV_ACCESS_REMOTE_WRITE here."
            ),
            IBV_WC_WR_FLUSH_ERR => write!(
                out,
                "The QP has stopped, though the program did not stop it. The cause is in an error completion on its \
                 other CQ, or in an event of ibv_get_async_event."
            ),
            _ => write!(out, "ferroce found no fault in the request. dmesg may have more, at either end."),
        }
    }

    fn unanswered(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "No answer")?;
        if let Some((attributes, route)) = &self.connection {
            let ibv_qp_attr { timeout, retry_cnt, ah_attr: ibv_ah_attr { grh, is_global, .. }, .. } =
                **attributes;
            // Each try waits for 4.096 µs << timeout, and the specification allows up to four times that.
            let microseconds = (4096u64 << timeout.min(31)) * (u64::from(retry_cnt) + 1) / 1000;
            let (whole, part) = (microseconds / 1000, microseconds % 1000 / 100);
            write!(out, " for at least {whole}.{part} ms (timeout {timeout}, retry_cnt {retry_cnt}), ")?;
            write!(out, "{}", route.ends())?;
            if is_global != 0 {
                write!(out, ", traffic class {}, hop limit {}", grh.traffic_class, grh.hop_limit)?;
                let asked = self.completion.qp.map_or(grh.hop_limit, |qp| qp.hop_limit);
                if asked != grh.hop_limit {
                    write!(out, " (the route's; the program gave hop limit {asked})")?;
                } else if asked <= 1 {
                    write!(out, ", which no router passes")?;
                }
            }
        }
        let (history, causes) = match self.request.map(|_| self.completion.is_first) {
            Some(true) => (
                " No send on this QP has ever completed.",
                "the peer's QP is not in RTR yet, or has ended; its number, PSN or GID is wrong; the network drops RoCE",
            ),
            Some(false) => (
                " Earlier sends on this QP did complete.",
                "the peer has ended, or its QP has failed; a link went down; the network drops large packets, or is \
                 congested",
            ),
            None => ("", "the peer's QP is not ready or has ended; its address is wrong; packets are lost"),
        };
        writeln!(out, ".{history}")?;
        // What is known to be wrong comes before what may be.
        let mut known = Sentences { out, is_empty: true };
        write!(known, "{}", fmt::from_fn(|out| self.mtu(out)))?;
        if let Some((_, route)) = &self.connection {
            write!(known, "{}", fmt::from_fn(|out| route.obstacles(out)))?;
        }
        let possible = if known.is_empty { "Possible" } else { " Other possible" };
        write!(out, "{possible} causes: {causes}.")
    }

    /// Most drivers accept a path MTU that the port cannot carry, so this is the first chance to say so.
    fn mtu(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match &self.connection {
            Some((attributes, route))
                if mtu_bytes(attributes.path_mtu) > mtu_bytes(route.port.active_mtu) =>
            {
                write!(out, " This QP's {}", mtu_above_port(attributes.path_mtu, &route.port))
            }
            _ => Ok(()),
        }
    }
}

/// Takes sentences that each start with a space, and drops that of the first.
struct Sentences<'a, 'b> {
    out: &'a mut Formatter<'b>,
    is_empty: bool,
}

impl Write for Sentences<'_, '_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let text = if self.is_empty { text.trim_start() } else { text };
        self.is_empty &= text.is_empty();
        self.out.write_str(text)
    }
}
