//! Eight threads post, poll, modify, resize and destroy at once. Every request must complete exactly once.
//!
//! Threads work in bursts on queues that are often made anew, so that locks keep earning and losing their bias.

use std::sync::RwLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Instant;
use std::{io, thread};

use fastrand::Rng;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::loopback;

/// QPs that share BlueFlame registers; queues whose first owner has exited; `membarrier` denied from the
/// start, or from halfway on.
pub const VARIANTS: [&str; 4] = ["shared", "exited", "denied", "denied-midway"];

const THREADS: u64 = 8;
const GROUPS: usize = 3;
/// How many requests a CQ's QPs may have in flight together. Each queue alone has room for them.
const CREDITS: u32 = 64;
/// Marks a request whose QP is reset or destroyed without waiting for it.
const ABANDONED: u64 = 1 << 63;

/// QPs that talk to themselves, and their CQ.
struct Group {
    cq: CqEx,
    qps: Vec<Qp>,
    credits: AtomicU32,
}

struct Stress {
    context: Context,
    pd: Pd,
    path: Path,
    /// How often each request has completed. A receive has an even number, and its send the next.
    completions: Vec<AtomicU8>,
    posted: AtomicU64,
    qps_per_group: usize,
    exited_owner: bool,
}

impl Stress {
    fn create_qp(&self, cq: &CqEx) -> Qp {
        self.pd.loopback_qp(&QpSpec::new(IBV_QPT_RC, cq).with_builder(), &self.path).unwrap()
    }

    fn create_group(&self, random: &mut Rng) -> Group {
        let mut create = || {
            let cq = ferroce_tests::fixture::create_cq(&self.context, 255).unwrap();
            let qps = Vec::from_iter((0..self.qps_per_group).map(|_| self.create_qp(&cq)));
            let group = Group { cq, qps, credits: AtomicU32::new(CREDITS) };
            for qp in group.qps.iter().flat_map(|qp| [qp; 10]) {
                self.post(&group, qp, random);
                self.poll(&group, random);
            }
            group
        };
        if self.exited_owner { thread::scope(|scope| scope.spawn(create).join().unwrap()) } else { create() }
    }

    fn post(&self, group: &Group, qp: &Qp, random: &mut Rng) {
        let messages = random.u32(1..=3);
        if group.credits.fetch_update(AcqRel, Acquire, |left| left.checked_sub(2 * messages)).is_err() {
            return thread::yield_now();
        }
        let first = self.posted.fetch_add(2 * u64::from(messages), Relaxed);
        let ids = (first..).step_by(2).take(messages as usize);
        qp.post_recv(link(&mut Vec::from_iter(ids.clone().map(|id| RecvWr::new(id, &[]))))).unwrap();
        if random.bool() {
            qp.post_send(link(&mut Vec::from_iter(ids.map(|id| SendWr::new(id + 1, Op::Send, &[])))))
                .unwrap();
        } else {
            let mut batch = qp.extended().unwrap().start();
            ids.for_each(|id| _ = batch.request(id + 1, IBV_SEND_SIGNALED, Op::Send).sge_list(&[]));
            batch.complete().unwrap();
        }
    }

    fn poll(&self, group: &Group, random: &mut Rng) {
        let mut room = [ibv_wc::default(); 16];
        for wc in loopback::poll(&group.cq, random.bool(), &mut room[..random.usize(1..=16)]) {
            if wc.wr_id & ABANDONED == 0 {
                let opcode = if wc.wr_id % 2 == 0 { IBV_WC_RECV } else { IBV_WC_SEND };
                assert_eq!((wc.status, wc.opcode), (IBV_WC_SUCCESS, opcode), "request {}", wc.wr_id);
                assert_eq!(
                    self.completions[wc.wr_id as usize].fetch_add(1, Relaxed),
                    0,
                    "{} twice",
                    wc.wr_id
                );
                group.credits.fetch_add(1, Release);
            }
        }
    }

    fn drain(&self, group: &Group, random: &mut Rng) {
        let start = Instant::now();
        while group.credits.load(Acquire) != CREDITS {
            self.poll(group, random);
            assert!(start.elapsed() < PATIENCE, "a request was lost");
        }
    }

    /// Has a CQ cleaned of a QP's completions, while other threads poll it.
    fn abandon(&self, group: &Group, random: &mut Rng) {
        let qp = self.create_qp(&group.cq);
        for _ in 0..4 {
            qp.post_recv(&mut RecvWr::new(ABANDONED, &[])).unwrap();
            qp.post_send(&mut SendWr::new(ABANDONED, Op::Send, &[])).unwrap();
        }
        for state in [IBV_QPS_ERR, IBV_QPS_RESET].into_iter().filter(|_| random.bool()) {
            qp.set_state(state).unwrap();
        }
        qp.handle.destroy().unwrap();
    }

    fn disturb(&self, group: &Group, random: &mut Rng) {
        let (qp, attributes) = (
            &group.qps[random.usize(..group.qps.len())],
            ibv_qp_attr { qp_state: IBV_QPS_RTS, min_rnr_timer: 1, ..Default::default() },
        );
        match random.u8(..3) {
            0 => qp.modify(&attributes, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER).unwrap(),
            1 => self.abandon(group, random),
            _ => match group.cq.resize(random.i32(255..1024)) {
                Err(error) if self.context.name().starts_with("hns") => {
                    assert_eq!(error.raw_os_error(), Some(libc::EOPNOTSUPP))
                }
                outcome => outcome.unwrap(),
            },
        }
    }

    fn work(&self, groups: &[RwLock<Group>], until: u64, random: &mut Rng) {
        while self.posted.load(Relaxed) < until {
            let group = &groups[random.usize(..groups.len())];
            if random.u8(..16) == 0 {
                let group = &mut *group.write().unwrap();
                self.drain(group, random);
                // The old QPs go first, to give their BlueFlame registers back.
                group.qps.drain(..).for_each(|qp| qp.handle.destroy().unwrap());
                *group = self.create_group(random);
            }
            let group = &*group.read().unwrap();
            let qp = &group.qps[random.usize(..group.qps.len())];
            for _ in 0..1 << random.u8(..9) {
                self.post(group, qp, random);
                self.poll(group, random);
                if random.u8(..64) == 0 {
                    self.disturb(group, random);
                }
            }
        }
    }
}

pub fn run(requests: u64, variants: &[&str]) -> io::Result<()> {
    let deny_if = |variant| {
        variants
            .contains(&variant)
            .then(|| ferroce_tests::Filter::denying(&[libc::SYS_membarrier]).install().unwrap())
    };
    // The provider registers when libibverbs is loaded, which comes next.
    deny_if("denied");
    let context = loopback::open()?;
    let stress = Stress {
        pd: context.alloc_pd()?,
        path: context.local_path(1)?,
        context,
        // Bursts that have begun are finished.
        completions: Vec::from_iter((0..requests + 100_000).map(|_| AtomicU8::new(0))),
        posted: AtomicU64::new(0),
        // ConnectX-5 gives four QPs a register each, and has twelve for all the others.
        qps_per_group: if variants.contains(&"shared") { 10 } else { 1 },
        exited_owner: variants.contains(&"exited"),
    };
    let mut random = Rng::with_seed(0);
    let groups = [(); GROUPS].map(|()| RwLock::new(stress.create_group(&mut random)));
    thread::scope(|scope| {
        for seed in 1..=THREADS {
            let (stress, groups, mut random) = (&stress, &groups, Rng::with_seed(seed));
            scope.spawn(move || {
                if seed == 1 {
                    stress.work(groups, requests / 2, &mut random);
                    deny_if("denied-midway");
                }
                stress.work(groups, requests, &mut random);
            });
        }
    });
    groups.iter().for_each(|group| stress.drain(&group.read().unwrap(), &mut random));
    let posted = stress.posted.into_inner();
    assert!(stress.completions[..posted as usize].iter().all(|count| count.load(Relaxed) == 1));
    println!("{posted} requests completed exactly once");
    Ok(())
}
