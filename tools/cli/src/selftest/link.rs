//! Two QPs on one port, behind either pair of posting and polling APIs.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// Requests go from the first half of the memory to the second.
pub const HALF: usize = 72 << 10;
/// The depth of each work queue. It is small, so that the rings wrap several times.
const DEPTH: u32 = 16;
/// The most SGEs of a request. hns then needs its extended SGE ring.
pub const MAX_SGES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Api {
    /// `ibv_post_send` and `ibv_poll_cq`.
    Classic,
    /// `ibv_wr_*` and `ibv_start_poll`.
    Extended,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Rc,
    RcWithSrq,
    Uc,
    Ud,
    Xrc,
}

/// The error for what a device or its provider does not claim to have.
#[derive(Debug)]
pub struct Unsupported;

impl std::fmt::Display for Unsupported {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("not supported")
    }
}

impl std::error::Error for Unsupported {}

/// The result of a verb that a provider need not have. Drivers differ in how they say so.
pub fn optional<T>(verb: &'static str, result: io::Result<T>) -> Result<T> {
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL)) => Err(Unsupported.into()),
        _ => result.context(verb),
    }
}

/// A port, and the path to itself.
pub struct Loopback {
    context: Context,
    pub device: ibv_device_attr_ex,
    pub pd: Pd,
    pub path: Path,
    pub memory: Mr,
    /// Random bytes that the memory is filled from.
    pub noise: Vec<u8>,
    pub patience: Duration,
}

impl Loopback {
    pub fn new(context: Context, port: u8, gid_index: u8, patience: Duration) -> Result<Self> {
        let device = context.query_device_ex().context("ibv_query_device_ex")?;
        let (pd, path) = (context.alloc_pd().context("ibv_alloc_pd")?, context.path_by_gid(port, gid_index)?);
        let reads = device.orig_attr.max_qp_rd_atom.min(device.orig_attr.max_qp_init_rd_atom).min(4) as u8;
        // A card without atomics may refuse a region or a QP that asks for the right to them.
        let access = match device.orig_attr.atomic_cap {
            IBV_ATOMIC_NONE => ALL_ACCESS & !IBV_ACCESS_REMOTE_ATOMIC,
            _ => ALL_ACCESS,
        };
        let memory = pd.register_new(2 * HALF, access).context("ibv_reg_mr")?;
        let (mut noise, mut generator) = (vec![0; 3 * HALF], fastrand::Rng::with_seed(1));
        generator.fill(&mut noise);
        Ok(Self {
            context,
            device,
            pd,
            path: Path { reads, access, timeout: 18, ..path },
            memory,
            noise,
            patience,
        })
    }

    pub fn mtu(&self) -> usize {
        128 << self.path.mtu
    }
}

/// A CQ of either API.
pub struct Completions(pub Cq, Option<CqEx>, Duration);

impl Completions {
    fn new(port: &Loopback, api: Api, channel: &Channel) -> Result<Self> {
        let entries = 2 * DEPTH;
        if api == Api::Classic {
            let cq = port.context.create_cq(entries as i32, Some(channel)).context("ibv_create_cq")?;
            return Ok(Self(cq, None, port.patience));
        }
        let fields =
            IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_SRC_QP;
        let spec = CqSpec { entries, fields, channel: Some(channel.clone()), ..Default::default() };
        let cq = optional("ibv_create_cq_ex", port.context.create_cq_ex(&spec))?;
        Ok(Self(Cq::clone(&cq), Some(cq), port.patience))
    }

    fn poll(&self, room: &mut [ibv_wc]) -> Result<usize, PollError> {
        match &self.1 {
            Some(extended) => extended.poll_ex(room),
            None => self.0.poll(room),
        }
    }

    /// Waits for the requests with these `wr_id`s to complete with this status. Any other completion is a fault.
    pub fn expect(
        &self,
        side: &str,
        ids: std::ops::Range<u64>,
        status: ibv_wc_status,
    ) -> Result<Vec<ibv_wc>> {
        let (count, start) = (ids.clone().count(), Instant::now());
        let (mut all, mut found) = (vec![ibv_wc::default(); count + 1], 0);
        loop {
            let is_late = start.elapsed() > self.2;
            found += self.poll(&mut all[found..])?;
            if let Some(failed) = all[..found].iter().find(|completion| completion.status != status) {
                anyhow::bail!(
                    "a {side} ended with \"{}\", vendor code {:#x}",
                    status_text(failed.status),
                    failed.vendor_err
                );
            } else if found >= count || is_late {
                break;
            }
            std::thread::yield_now();
        }
        ensure!(found == count, "{found} {side} completions came, not {count}");
        all.truncate(count);
        ensure!(
            all.iter().map(|completion| completion.wr_id).eq(ids),
            "a {side} completion has the wrong wr_id"
        );
        Ok(all)
    }
}

/// A send request, for either API.
pub struct Request<'a> {
    pub id: u64,
    pub op: Op<'a>,
    pub sges: Vec<Sge<'a>>,
    pub flags: u32,
}

pub struct Link<'a> {
    pub port: &'a Loopback,
    pub transport: Transport,
    pub api: Api,
    pub sender: Qp,
    pub receiver: Qp,
    pub sends: Completions,
    pub receives: Completions,
    pub channel: Channel,
    srq: Option<Srq>,
    ah: Option<Ah>,
}

impl<'a> Link<'a> {
    /// `operations` are the `IBV_QP_EX_WITH_*` that the sender will post.
    pub fn new(port: &'a Loopback, transport: Transport, api: Api, operations: u32) -> Result<Self> {
        let (pd, channel) = (&port.pd, port.context.create_channel().context("ibv_create_comp_channel")?);
        let (sends, receives) =
            (Completions::new(port, api, &channel)?, Completions::new(port, api, &channel)?);
        let sges = MAX_SGES as u32;
        let kind = match transport {
            Transport::Rc | Transport::RcWithSrq => IBV_QPT_RC,
            Transport::Uc => IBV_QPT_UC,
            Transport::Ud => IBV_QPT_UD,
            Transport::Xrc => IBV_QPT_XRC_SEND,
        };
        let cap = ibv_qp_cap {
            max_send_wr: DEPTH,
            max_recv_wr: DEPTH,
            max_send_sge: sges,
            max_recv_sge: sges,
            max_inline_data: 96,
        };
        let send_ops = if api == Api::Extended { operations } else { 0 };
        let near = QpSpec { recv_cq: receives.0.clone(), cap, send_ops, ..QpSpec::new(kind, &sends.0) };
        let sends_only =
            QpSpec { cap: ibv_qp_cap { max_recv_wr: 0, max_recv_sge: 0, ..cap }, ..near.clone() };
        let (srq, near, far) = match transport {
            Transport::RcWithSrq => {
                let srq = Some(optional("ibv_create_srq", pd.create_srq(DEPTH, sges))?);
                (srq.clone(), near, QpSpec { srq, ..sends_only })
            }
            Transport::Xrc => {
                ensure!(port.device.orig_attr.device_cap_flags & IBV_DEVICE_XRC != 0, Unsupported);
                let xrcd = optional("ibv_open_xrcd", port.context.open_xrcd())?;
                let srq = pd.create_xrc_srq(&xrcd, &receives.0, DEPTH, sges).context("ibv_create_srq_ex")?;
                let target = QpSpec::new(IBV_QPT_XRC_RECV, &receives.0);
                (Some(srq), sends_only, QpSpec { xrcd: Some(xrcd), cap: Default::default(), ..target })
            }
            _ => (None, near.clone(), near),
        };
        let create = |spec| match (transport, api) {
            (Transport::Rc, Api::Classic) => pd.create_qp(spec).context("ibv_create_qp"),
            _ => optional("ibv_create_qp", pd.create_qp(spec)),
        };
        let (sender, receiver) = (create(&near)?, create(&far)?);
        // Some providers ignore send_ops_flags.
        ensure!(api == Api::Classic || sender.extended().is_ok(), Unsupported);
        sender.connect(&port.path, receiver.number()).context("ibv_modify_qp")?;
        receiver.connect(&port.path, sender.number()).context("ibv_modify_qp")?;
        let ah =
            (transport == Transport::Ud).then(|| pd.create_ah(&port.path.address).context("ibv_create_ah"));
        Ok(Self {
            port,
            transport,
            api,
            sender,
            receiver,
            sends,
            receives,
            channel,
            srq,
            ah: ah.transpose()?,
        })
    }

    pub fn post_receive(&self, id: u64, sges: &[Sge]) -> Result<()> {
        let request = &mut RecvWr::new(id, sges);
        match &self.srq {
            Some(srq) => srq.post_recv(request).context("ibv_post_srq_recv"),
            None => self.receiver.post_recv(request).context("ibv_post_recv"),
        }
    }

    /// Posts one list.
    pub fn post(&self, qp: &Qp, requests: &[Request]) -> Result<()> {
        let target =
            self.srq.as_ref().filter(|_| self.transport == Transport::Xrc).map(Srq::number).transpose()?;
        let peer = self.receiver.number();
        if self.api == Api::Classic {
            let mut list = Vec::new();
            for Request { id, op, sges, flags } in requests {
                let request = SendWr::new(*id, *op, sges).flags(*flags);
                let request = self.ah.as_ref().map_or(request, |ah| request.to(ah, peer, QKEY));
                list.push(target.map_or(request, |number| request.to_srq(number)));
            }
            return qp.post_send(link(&mut list)).context("ibv_post_send");
        }
        let mut batch = qp.extended()?.start();
        for Request { id, op, sges, flags } in requests {
            // The stock Soft-RoCE provider needs IBV_SEND_INLINE here too.
            batch.request(*id, *flags, *op);
            if let Some(ah) = &self.ah {
                batch.to(ah, peer, QKEY);
            } else if let Some(number) = target {
                batch.to_srq(number);
            }
            match (op, flags & IBV_SEND_INLINE != 0, &sges[..]) {
                (Op::Bind(_) | Op::LocalInvalidate(_), ..) => continue,
                (_, true, [piece]) => batch.inline(*piece),
                (_, true, _) => batch.inline_list(sges),
                (_, false, [piece]) => batch.sge(*piece),
                (_, false, _) => batch.sge_list(sges),
            };
        }
        batch.complete().context("ibv_wr_complete")
    }
}
