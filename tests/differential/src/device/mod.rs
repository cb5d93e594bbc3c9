//! The emulated NIC of a player, which writes down all that it is given, in order.

mod commands;
mod fault;
mod format;
mod hns;
mod hns_kernels;
mod new_rings;
mod ring;
mod stores;
mod trap;

use crate::Args;
use crate::model::Family;
use crate::transcript::{cover, note};
use anyhow::{Context, Result};
use ferroce_emulator::fabric::network::PortShape;
use ferroce_emulator::fabric::{QpState, Settings};
use ferroce_emulator::hold;
use ferroce_emulator::linux::Touched;
use ferroce_emulator::linux::uverbs::Bundle;
use ferroce_emulator::probe::{LENT_COMMAND, Layout, RingLayout};
use ferroce_emulator::trace::{self, Observer};
use ferroce_emulator::{Errno, Kernel};
use ferroce_kernel_abi::uverbs::{IB_USER_VERBS_CMD_FLAG_EXTENDED, IB_USER_VERBS_EX_CMD_MODIFY_QP};
use ferroce_verbs::Qp;
use ferroce_verbs::abi::{IBV_QPT_UD, IBV_QPT_XRC_RECV, ibv_qp_attr, ibv_qp_init_attr};
use ring::SendRing;
use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use stores::{Raw, Stores};

pub use fault::Fault;
pub use hns_kernels::HnsKernel;

/// The fault goes into the first single request after this many posts.
const POSTS_BEFORE_FAULT: u32 = 40;

pub struct Device {
    kernel: &'static Kernel,
    family: Family,
    /// What free slots of a send ring are filled with.
    filler: u8,
    watch: bool,
    is_ferroce: bool,
    hns_kernel: Option<HnsKernel>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stores: Stores,
    handles: commands::Handles,
    /// The QPs whose records are followed: each one's send ring, and whether it receives through an SRQ.
    followed: HashMap<u32, (RingLayout, bool)>,
    /// The ring that the provider is being called for.
    ring: Option<SendRing>,
    /// The posting calls of this episode. A WQE may be flushed long after its own.
    calls: Vec<Call>,
    /// A QP has been reset, which may have freed the slots of an SRQ out of order.
    has_reset: bool,
    querying: bool,
    posts: u32,
    fault: Option<Fault>,
    /// The fault that goes into the current call.
    injecting: Option<Fault>,
}

struct Call {
    qpn: u32,
    /// The counter of its first WQE.
    first: u32,
    is_built: bool,
}

fn add_nic(kernel: &'static Kernel, args: &Args) -> Result<()> {
    let model = ferroce_emulator::model::find(args.model.name).context("the emulator lacks the model")?;
    let mut machine = kernel.lock()?;
    if args.infiniband {
        let device = machine.topology().add_bare_device(model)?;
        machine
            .topology()
            .add_port(device, &PortShape { infiniband: true, ..Default::default() })
            .map_err(anyhow::Error::msg)?;
    } else {
        machine.topology().add_device(model)?;
    }
    Ok(())
}

impl Device {
    /// Makes a fabric with one NIC for this process.
    pub fn start(args: &Args, ferroce: bool) -> Result<&'static Self> {
        // Stock's copy of a direct WQE never ends on x86-64.
        let direct_wqe = args.direct_wqe && ferroce;
        let kernel = Kernel::create(Settings { linux: args.kernel, direct_wqe, ..Default::default() })?;
        if !ferroce {
            // Stock hns knows no other way to change a QP, and so does not run on Linux 5.10.
            LENT_COMMAND.store(IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_MODIFY_QP, Relaxed);
        }
        let writer = hns::Writer { is_stock: !ferroce, ..Default::default() };
        add_nic(kernel, args)?;
        kernel.install();
        let device = Box::leak(Box::new(Self {
            kernel,
            family: args.model.family,
            filler: if ferroce && args.garbage { 0xa5 } else { 0 },
            watch: ferroce && !args.no_watch,
            is_ferroce: ferroce,
            hns_kernel: args.hns_kernel,
            state: Mutex::new(State { fault: args.fault.filter(|_| ferroce), ..Default::default() }),
        }));
        hold(&device.state).stores.writer = writer;
        // SAFETY: it leaves the outputs of commands where they are, and within their capacity.
        unsafe { trace::observe(device) };
        trap::install(device)?;
        Ok(device)
    }

    /// Starts a section whose numbers and keys do not depend on what came before.
    pub fn section(&self, title: &str) -> Result<()> {
        crate::transcript::section(title);
        Ok(self.kernel.rewind_numbers()?)
    }

    fn layout(&self, qp: &Qp) -> Layout {
        self.kernel.layout(qp.number()).expect("a live QP")
    }

    /// Follows the records of these QPs from now on, and writes down the rings of those that are new.
    pub fn follow<'a>(&self, qps: impl Iterator<Item = &'a Qp>, xrc_srq: Option<u32>) -> Result<()> {
        for qp in qps {
            let mut layout = self.layout(qp);
            let machine = self.kernel.lock()?;
            let mut has_srq = machine.fabric().qps[layout.send.number].srq != 0;
            if let Some(number) = xrc_srq.filter(|_| qp.kind() == IBV_QPT_XRC_RECV) {
                let queue = &machine.fabric().srqs[number].queue;
                (layout.receive, has_srq) =
                    (RingLayout { record: queue.record, number, ..RingLayout::bare(queue.ring) }, true);
            }
            drop(machine);
            let mut state = hold(&self.state);
            state.stores.datagrams = qp.kind() == IBV_QPT_UD;
            state.stores.follow(self.family, &layout);
            if state.followed.insert(layout.send.number, (layout.send, has_srq)).is_none() {
                new_rings::note_all(self.family, &layout, !self.is_ferroce);
            }
        }
        Ok(())
    }

    /// Makes a polling call, and then writes down the records.
    pub fn polling<T>(&self, call: impl FnOnce() -> T) -> T {
        hold(&self.state).stores.polling = true;
        let result = call();
        let stores = &mut hold(&self.state).stores;
        stores.polling = false;
        stores.catch_up(self.family);
        result
    }

    /// Queries a QP. ferroce also does that unasked, to explain a failure, and such commands are left out.
    pub fn query(&self, qp: &Qp, mask: u32) -> std::io::Result<(ibv_qp_attr, ibv_qp_init_attr)> {
        hold(&self.state).querying = true;
        let answer = qp.query(mask);
        hold(&self.state).querying = false;
        answer
    }

    /// Resets a QP. Stock hns leaves its records at their old counts, so they are cleared for it.
    pub fn reset(&self, qp: &Qp) -> std::io::Result<()> {
        let Layout { send, receive, srq_indexes, .. } = self.layout(qp);
        hold(&self.state).has_reset = true;
        // hns_roce refuses a change from RESET to RESET.
        if self.kernel.lock()?.fabric().qps[send.number].state != QpState::Reset {
            qp.set_state(ferroce_verbs::abi::IBV_QPS_RESET)?;
        }
        if self.family == Family::Hns && hold(&self.state).stores.writer.is_stock {
            for record in [send.record, if srq_indexes.entries == 0 { receive.record } else { 0 }] {
                if record != 0 {
                    Raw(record as usize..record as usize + 4).change(|count| count.fill(0));
                }
            }
        }
        Ok(())
    }

    /// Forgets an episode's queues, which are about to be destroyed.
    pub fn forget_queues(&self) {
        let mut state = hold(&self.state);
        state.stores.forget_records();
        state.followed.clear();
        state.calls.clear();
        state.has_reset = false;
    }

    /// Makes a posting call, and lets the device finish what comes of it.
    pub fn posting<T>(&self, qp: &Qp, single: bool, call: impl FnOnce() -> T) -> T {
        let mut ring = SendRing::new(self.family, self.layout(qp), single);
        let mut state = hold(&self.state);
        state.calls.push(Call { qpn: qp.number(), first: ring.first_free(), is_built: false });
        ring.fill(self.filler);
        state.posts += 1;
        state.stores.writer.qpn = qp.number();
        if single && state.posts > POSTS_BEFORE_FAULT {
            state.injecting = state.fault.take();
        }
        state.injecting.inspect(|fault| fault.before_call(&mut ring));
        state.stores.losing = state.injecting == Some(Fault::MissingDoorbell);
        if self.watch {
            ring.guard(true);
        }
        state.ring = Some(ring);
        drop(state);
        let result = call();
        self.call_ends();
        // A request that nobody answers fails on the device's own thread, after a few microseconds.
        while self.kernel.lock().is_ok_and(|machine| machine.fabric().qps[qp.number()].retries.due != 0) {
            std::thread::yield_now();
        }
        result
    }

    fn call_ends(&self) {
        let mut state = hold(&self.state);
        state.stores.catch_up(self.family);
        state.stores.losing = false;
        if let Some(ring) = state.ring.take() {
            if self.watch {
                ring.guard(false);
                ring.check_end_of_call();
            }
            ring.restore();
            state.injecting.take().inspect(|fault| fault.after_call(&ring));
        }
    }

    /// Says that a batch is built, and that `ibv_wr_complete` or `ibv_wr_abort` comes next.
    pub fn batch_built(&self) {
        hold(&self.state).calls.last_mut().into_iter().for_each(|call| call.is_built = true);
        if self.watch && hold(&self.state).ring.as_ref().is_some_and(SendRing::has_published) {
            note!("violation: a WQE was published before ibv_wr_complete");
        }
    }
}

impl Observer for Device {
    fn answering(&self, bundle: &mut Bundle) {
        self.hns_kernel.inspect(|kernel| kernel.answer(bundle, self.is_ferroce));
    }

    fn command(&self, bundle: &Bundle, result: Result<(), Errno>) {
        if self.hns_kernel.is_some_and(|kernel| kernel.is_withheld(bundle, result)) {
            return cover("withheld commands");
        }
        let mut state = hold(&self.state);
        if commands::queries_qp(bundle) && !state.querying {
            return;
        }
        if let Some(line) = commands::describe(self.family, &mut state.handles, bundle, result) {
            state.stores.catch_up(self.family);
            note!("{line}");
        }
    }

    fn mapped(&self, _offset: u64, address: u64, _device_view: u64, length: usize) {
        hold(&self.state).stores.add_bar(address as usize..address as usize + length);
    }

    fn returned(&self, _: Touched) {
        self.call_ends();
    }

    fn send_wqe(&self, qpn: u32, index: u32, bytes: &[u8]) {
        let Stores { writer, datagrams, .. } = hold(&self.state).stores;
        let is_built = (hold(&self.state).calls.iter())
            .rfind(|call| call.qpn == qpn && call.first <= index)
            .is_some_and(|call| call.is_built);
        let even =
            if self.family == Family::Hns { &hns::wqe(bytes, writer, is_built, datagrams) } else { bytes };
        note!("send WQE {index} of QP {qpn:#x}: {}", format::send_wqe(self.family, even, datagrams));
        if self.family == Family::Hns && bytes.len() > 64 {
            cover("WQEs with extended SGEs");
        }
        if let Some(&(ring, _)) = hold(&self.state).followed.get(&qpn) {
            let slots = if self.family == Family::Mlx5 { bytes.len().div_ceil(64) as u32 } else { 1 };
            match (index % ring.entries + slots).cmp(&ring.entries) {
                std::cmp::Ordering::Less => {}
                std::cmp::Ordering::Equal => cover("ring wraps after a WQE"),
                std::cmp::Ordering::Greater => cover("ring wraps inside a WQE"),
            }
        }
    }

    fn receive_wqe(&self, qpn: u32, _index: u32, bytes: &[u8]) {
        let state = hold(&self.state);
        let has_link =
            self.family != Family::Hns && state.followed.get(&qpn).is_some_and(|&(_, has_srq)| has_srq);
        // Stock mlx4 reuses slots in the order in which they were freed. ferroce keeps them ascending, as stock mlx5 does.
        let without_link = has_link && self.family == Family::Mlx4 && state.has_reset;
        if has_link && !without_link {
            cover("SRQ links");
        }
        note!("receive WQE for QP {qpn:#x}: {}", format::receive_wqe(self.family, bytes, without_link));
    }

    fn fault(&self, message: &str) {
        note!("the NIC complains: {message}");
    }
}

impl trap::Witness for Device {
    fn before(&self, address: usize) -> bool {
        let state = &mut *hold(&self.state);
        state.ring.as_mut().is_some_and(|ring| ring.before_store(address))
            || state.stores.before(self.family, address)
    }

    fn after(&self, address: usize) {
        let state = &mut *hold(&self.state);
        if !state.ring.as_mut().is_some_and(|ring| ring.after_store(address)) {
            state.stores.after(address);
        }
    }
}
