//! The emulated NIC of a player, which writes down all that it is given, in order.

mod commands;
mod fault;
mod format;
mod ring;
mod stores;
mod trap;

use crate::Args;
use crate::model::Family;
use crate::transcript::{cover, note};
use anyhow::{Context, Result};
use ferroce_emulator::engine::Posted;
use ferroce_emulator::fabric::{Linux, Settings};
use ferroce_emulator::kernel::hold;
use ferroce_emulator::probe::Layout;
use ferroce_emulator::trace::{self, Observer};
use ferroce_emulator::uverbs::Bundle;
use ferroce_emulator::{Errno, Kernel};
use ferroce_verbs::Qp;
use ring::SendRing;
use std::collections::HashMap;
use std::sync::Mutex;
use stores::Stores;

pub use fault::Fault;

/// The fault goes into the first single request after this many posts.
const POSTS_BEFORE_FAULT: u32 = 40;

pub struct Device {
    kernel: &'static Kernel,
    family: Family,
    /// What free slots of a send ring are filled with.
    filler: u8,
    watch: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stores: Stores,
    handles: commands::Handles,
    /// The QPs whose records are followed.
    followed: HashMap<u32, Layout>,
    /// The ring that the provider is being called for.
    ring: Option<SendRing>,
    posts: u32,
    fault: Option<Fault>,
    /// The fault that goes into the current call.
    injecting: Option<Fault>,
}

impl Device {
    /// Makes a fabric with one NIC for this process.
    pub fn start(args: &Args, ferroce: bool) -> Result<&'static Self> {
        let linux = if args.oldest_kernel { Linux::V5_10 } else { Linux::default() };
        let kernel = Kernel::create(Settings { linux, ..Default::default() })?;
        let model = ferroce_emulator::model::find(args.model.name).context("the emulator lacks the model")?;
        kernel.lock()?.fabric.add_device(model)?;
        kernel.install();
        let device = Box::leak(Box::new(Self {
            kernel,
            family: args.model.family,
            filler: if ferroce && args.garbage { 0xa5 } else { 0 },
            watch: ferroce && !args.no_watch,
            state: Mutex::new(State { fault: args.fault.filter(|_| ferroce), ..Default::default() }),
        }));
        trace::observe(device);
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

    /// Follows the records of these QPs from now on.
    pub fn follow<'a>(&self, qps: impl Iterator<Item = &'a Qp>) {
        let layouts: Vec<_> = qps.map(|qp| (self.layout(qp), qp.kind())).collect();
        let mut state = hold(&self.state);
        for (layout, kind) in layouts {
            state.stores.datagrams = kind == ferroce_verbs::abi::IBV_QPT_UD;
            state.stores.follow(self.family, &layout);
            state.followed.insert(layout.send.number, layout);
        }
    }

    /// Writes down what the provider has stored since the last line.
    pub fn catch_up(&self) {
        hold(&self.state).stores.catch_up(self.family);
    }

    /// Forgets an episode's queues, which are about to be destroyed.
    pub fn forget_queues(&self) {
        let mut state = hold(&self.state);
        state.stores.forget_records();
        state.followed.clear();
    }

    /// Makes a posting call, and lets the device finish what comes of it.
    pub fn posting<T>(&self, qp: &Qp, single: bool, call: impl FnOnce() -> T) -> T {
        let mut ring = SendRing::new(self.family, self.layout(qp), single);
        let mut state = hold(&self.state);
        ring.fill(self.filler);
        state.posts += 1;
        if single && state.posts > POSTS_BEFORE_FAULT {
            state.injecting = state.fault.take();
        }
        state.injecting.inspect(|fault| fault.before_call(&ring));
        state.stores.losing = state.injecting == Some(Fault::MissingDoorbell);
        if self.watch {
            ring.guard(true);
        }
        state.ring = Some(ring);
        drop(state);
        let result = call();
        self.call_ends();
        // A request that nobody answers fails on the device's own thread, after a few microseconds.
        while self.kernel.lock().is_ok_and(|machine| machine.fabric.qps[qp.number()].retries.due != 0) {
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
        if self.watch && hold(&self.state).ring.as_ref().is_some_and(SendRing::has_published) {
            note!("violation: a WQE was published before ibv_wr_complete");
        }
    }
}

impl Observer for Device {
    fn command(&self, bundle: &Bundle, result: Result<(), Errno>) {
        let mut state = hold(&self.state);
        state.stores.catch_up(self.family);
        commands::note(self.family, &mut state.handles, bundle, result);
    }

    fn mapped(&self, _offset: u64, address: u64, _device_view: u64, length: usize) {
        hold(&self.state).stores.add_bar(address as usize..address as usize + length);
    }

    fn returned(&self, _: Posted) {
        self.call_ends();
    }

    fn send_wqe(&self, qpn: u32, index: u32, bytes: &[u8]) {
        note!(
            "send WQE {index} of QP {qpn:#x}: {}",
            format::send_wqe(self.family, bytes, hold(&self.state).stores.datagrams)
        );
        if let Some(ring) = hold(&self.state).followed.get(&qpn).map(|layout| layout.send) {
            let slots = if self.family == Family::Mlx5 { bytes.len().div_ceil(64) as u32 } else { 1 };
            match (index % ring.entries + slots).cmp(&ring.entries) {
                std::cmp::Ordering::Less => {}
                std::cmp::Ordering::Equal => cover("ring wraps after a WQE"),
                std::cmp::Ordering::Greater => cover("ring wraps inside a WQE"),
            }
        }
    }

    fn receive_wqe(&self, qpn: u32, _index: u32, bytes: &[u8]) {
        let shared = hold(&self.state)
            .followed
            .get(&qpn)
            .is_some_and(|layout| layout.send.entries == 0 || layout.receive.number != qpn);
        note!("receive WQE for QP {qpn:#x}: {}", format::receive_wqe(self.family, bytes, shared));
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
