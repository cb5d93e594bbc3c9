//! An episode's objects: two QPs that talk to each other, with all that they need.

use super::{MEMORY_BYTES, Player, outcome};
use crate::model::Family;
use crate::transcript::note;
use anyhow::{Context as _, Result};
use fastrand::Rng;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

/// The fields that every NIC's extended CQ has.
pub const FIELDS: u32 = IBV_WC_EX_WITH_BYTE_LEN
    | IBV_WC_EX_WITH_IMM
    | IBV_WC_EX_WITH_QP_NUM
    | IBV_WC_EX_WITH_SRC_QP
    | IBV_WC_EX_WITH_SLID
    | IBV_WC_EX_WITH_SL
    | IBV_WC_EX_WITH_DLID_PATH_BITS;

/// A CQ, with its extended side if it has one.
pub struct Completions {
    pub cq: Cq,
    pub extended: Option<CqEx>,
}

/// One of the two QPs.
pub struct End {
    pub qp: Qp,
    /// Requests since the last signaled one.
    pub unsignaled: u32,
    /// An upper bound on the requests that still take room in the send queue.
    pub queued: u32,
    /// Receives that no message has used. With an SRQ, the first end counts for both.
    pub credits: usize,
}

pub struct Episode<'a> {
    pub player: &'a Player,
    pub random: Rng,
    pub context: Context,
    pub pd: Pd,
    pub mr: Mr,
    pub path: Path,
    pub spec: QpSpec,
    pub ends: [End; 2],
    pub queues: Vec<Completions>,
    pub channel: Option<Channel>,
    /// The address that a UD QP sends to.
    pub ah: Option<Ah>,
    /// The SRQ that an XRC QP sends to. The second end then only receives.
    pub xrc_srq_number: Option<u32>,
    pub srq: Option<Srq>,
    /// The granted number of receives, and of SGEs in each.
    pub receive_limits: (usize, usize),
    /// A window of type 2, with its key while it is bound.
    pub window: Option<(Mw, Option<u32>)>,
    pub next_id: u64,
    /// A completion has told of an error since the QPs were last connected.
    pub failed: bool,
}

/// The random choices that an episode's objects are created from.
#[derive(Debug)]
struct EpisodeSpec {
    transport: ibv_qp_type,
    cap: ibv_qp_cap,
    srq: bool,
    signal_all: bool,
    builder: bool,
    separate_cqs: bool,
    extended_cq: bool,
    channel: bool,
}

/// Mostly small, so that rings wrap often; now and then anything up to `limit`.
fn smallish(random: &mut Rng, usual: u32, limit: u32) -> u32 {
    let most = if random.u8(..4) == 0 { limit } else { usual.min(limit) };
    random.u32(1..=most)
}

impl<'a> Episode<'a> {
    /// An episode for a probe, with small queues of fixed sizes.
    pub fn plain(player: &'a Player, context: &Context, transport: ibv_qp_type) -> Result<Self> {
        let cap = ibv_qp_cap {
            max_send_wr: 16,
            max_recv_wr: 16,
            max_send_sge: 2,
            max_recv_sge: 2,
            max_inline_data: 32,
        };
        let (builder, extended_cq) = (true, true);
        let choices = EpisodeSpec {
            transport,
            cap,
            srq: false,
            signal_all: false,
            builder,
            separate_cqs: false,
            extended_cq,
            channel: false,
        };
        Self::new(player, context, Rng::with_seed(1), &choices)?.context("cannot make plain queues")
    }

    /// An episode with queues of random types and sizes. The result is `None` if the provider refuses them.
    pub fn random(player: &'a Player, context: &Context, mut random: Rng) -> Result<Option<Self>> {
        let model = player.model;
        let choices = EpisodeSpec {
            transport: random.choice(model.transports).copied().unwrap_or(IBV_QPT_RC),
            cap: ibv_qp_cap {
                max_send_wr: smallish(&mut random, 16, 100),
                max_recv_wr: smallish(&mut random, 16, 100),
                max_send_sge: smallish(&mut random, 4, model.max_sge),
                max_recv_sge: smallish(&mut random, 4, model.max_sge),
                max_inline_data: u32::from(random.u8(..4) > 0) * smallish(&mut random, 100, model.max_inline),
            },
            srq: random.u8(..3) == 0 && model.srq,
            signal_all: random.u8(..5) == 0,
            builder: random.u8(..4) > 0,
            separate_cqs: random.bool(),
            extended_cq: random.u8(..3) > 0,
            channel: random.bool(),
        };
        Self::new(player, context, random, &choices)
    }

    fn new(
        player: &'a Player,
        context: &Context,
        mut random: Rng,
        choices: &EpisodeSpec,
    ) -> Result<Option<Self>> {
        note!("{choices:?}");
        let mut bytes = vec![0; MEMORY_BYTES];
        random.fill(&mut bytes);
        player.memory.write(0, &bytes);
        let (model, pd) = (player.model, context.alloc_pd()?);
        let mr =
            pd.register(&player.memory, ALL_ACCESS | if model.windows { IBV_ACCESS_MW_BIND } else { 0 })?;
        let channel = choices.channel.then(|| context.create_channel()).transpose()?;
        let queues = (0..1 + usize::from(choices.separate_cqs)).map(|_| {
            let spec = CqSpec {
                entries: random.u32(300..600),
                channel: channel.clone(),
                fields: FIELDS | if model.family == Family::Mlx4 { 0 } else { IBV_WC_EX_WITH_CVLAN },
                ..Default::default()
            };
            let extended = choices.extended_cq.then(|| context.create_cq_ex(&spec)).transpose()?;
            let plain = || context.create_cq(spec.entries as i32, channel.as_ref());
            let cq = extended.as_deref().cloned().map_or_else(plain, Ok)?;
            note!("the CQ holds {}", cq.capacity());
            Ok(Completions { cq, extended })
        });
        let queues = queues.collect::<Result<Vec<_>>>()?;

        let (cap, xrc) = (choices.cap, choices.transport == IBV_QPT_XRC_SEND);
        let mut spec =
            QpSpec { cap, signal_all: choices.signal_all, ..QpSpec::new(choices.transport, &queues[0].cq) };
        spec.recv_cq = queues[queues.len() - 1].cq.clone();
        let xrcd = xrc.then(|| context.open_xrcd()).transpose()?;
        let srq = match &xrcd {
            Some(xrcd) => Some(pd.create_xrc_srq(xrcd, &spec.recv_cq, cap.max_recv_wr, cap.max_recv_sge)),
            None => (choices.srq && choices.transport != IBV_QPT_UC)
                .then(|| pd.create_srq(cap.max_recv_wr, cap.max_recv_sge)),
        };
        let Some(srq) = outcome("create_srq", srq.transpose()) else { return Ok(None) };
        spec.srq = srq.clone().filter(|_| !xrc);
        if srq.is_some() {
            (spec.cap.max_recv_wr, spec.cap.max_recv_sge) = (0, 0);
        }
        let windows = model.windows && matches!(choices.transport, IBV_QPT_RC | IBV_QPT_UC);
        // Stock mlx4 has no builder. There, lists stand in for it.
        if choices.builder && (context.is_ferroce() || model.family != Family::Mlx4) {
            spec = spec.with_builder();
            spec.send_ops |= u32::from(windows) * (IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV);
            spec.send_ops |= u32::from(choices.transport == IBV_QPT_RC) * IBV_QP_EX_WITH_SEND_WITH_INV;
        }
        let other = match xrcd {
            Some(_) => {
                // A target has no CQ. Stock hns would clean one that was named for it.
                let unused = context.create_cq(1, None)?;
                QpSpec { xrcd, cap: Default::default(), ..QpSpec::new(IBV_QPT_XRC_RECV, &unused) }
            }
            None => spec.clone(),
        };
        let [Some(mut first), Some(mut second)] =
            [&spec, &other].map(|spec| outcome("create_qp", pd.create_qp(spec)))
        else {
            return Ok(None);
        };
        if model.family == Family::Hns {
            // Stock reports its true `max_send_sge` only in `ibv_query_qp`.
            first.cap.max_send_sge = first.query(IBV_QP_CAP)?.0.cap.max_send_sge;
        }
        first.cap = model.comparable(first.cap);
        second.cap = first.cap;
        note!("granted {:?}", first.cap);
        spec.send_ops = u32::from(choices.builder);
        let receive_limits = match srq {
            Some(_) => (cap.max_recv_wr as usize, cap.max_recv_sge as usize),
            None => (first.cap.max_recv_wr as usize, first.cap.max_recv_sge as usize),
        };
        let mut episode = Self {
            path: context.local_path(1)?,
            context: context.clone(),
            ends: [first, second].map(|qp| End { qp, unsignaled: 0, queued: 0, credits: 0 }),
            ah: None,
            xrc_srq_number: srq.as_ref().filter(|_| xrc).map(Srq::number).transpose()?,
            window: windows.then(|| pd.alloc_mw(IBV_MW_TYPE_2)).transpose()?.map(|window| (window, None)),
            next_id: random.u64(..) >> 1,
            failed: false,
            player,
            random,
            pd,
            mr,
            spec,
            queues,
            channel,
            srq,
            receive_limits,
        };
        episode.connect()?;
        Ok(Some(episode))
    }

    /// Whether the QPs were asked for the `ibv_wr_*` API.
    pub fn has_builder(&self) -> bool {
        self.spec.send_ops != 0
    }

    /// An address of this port, with every field that a program may choose drawn at random.
    pub fn random_path(&mut self) -> Result<Path> {
        // The default table of a RoCE port has six entries in use.
        let is_roce = self.path.address.dlid == 0;
        let mut path = self.context.path_by_gid(1, self.random.u8(..if is_roce { 6 } else { 1 }))?;
        let (address, random) = (&mut path.address, &mut self.random);
        (address.sl, address.grh.traffic_class, address.grh.hop_limit) =
            (random.u8(..8), random.u8(..), random.u8(1..));
        address.grh.flow_label = u32::from(random.u8(..4) > 0) * random.u32(..1 << 20);
        address.static_rate =
            random.choice([IBV_RATE_MAX, IBV_RATE_10_GBPS, IBV_RATE_40_GBPS]).unwrap_or(0) as u8;
        address.is_global = u8::from(is_roce || random.bool());
        // Waiting for a receive would make the outcome depend on time.
        Ok(Path { rnr_retries: 0, retries: 0, timeout: 1, reads: 1 << random.u8(..4), ..path })
    }

    /// Takes both QPs from reset to ready, by a new path.
    pub fn connect(&mut self) -> Result<()> {
        self.path = self.random_path()?;
        for (index, end) in self.ends.iter().enumerate() {
            end.qp.connect(&self.path, self.ends[1 - index].qp.number())?;
        }
        self.ah =
            (self.spec.kind == IBV_QPT_UD).then(|| self.pd.create_ah(&self.path.address)).transpose()?;
        self.player.device.follow(self.ends.iter().map(|end| &end.qp), self.xrc_srq_number)
    }

    /// Resets both QPs, which takes their completions out of the CQs.
    pub fn reset(&mut self) -> Result<()> {
        for end in &mut self.ends {
            self.player.device.reset(&end.qp)?;
            (end.unsignaled, end.queued, end.credits) = (0, 0, 0);
        }
        if let Some(window) = self.window.as_mut().filter(|(_, key)| key.is_some() || self.failed) {
            *window = (self.pd.alloc_mw(IBV_MW_TYPE_2)?, None);
        }
        self.failed = false;
        Ok(())
    }

    /// Polls what an invalid call has left in the CQs, then resets and reconnects both QPs.
    pub fn recover(&mut self) -> Result<()> {
        self.drain();
        self.reset().and_then(|()| self.connect())
    }
}

impl Drop for Episode<'_> {
    fn drop(&mut self) {
        self.player.device.forget_queues();
    }
}
