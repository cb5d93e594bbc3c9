//! The card runs on a host that is not the emulated Linux: one buffer stands for all memory, as a guest's would.

use std::cell::RefCell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_emulator::device::{Dma, DmaRead, Doorbells, Engine, Host, Interrupts, Pause, Posted, Span};
use ferroce_emulator::fabric::network::TopologyEditor;
use ferroce_emulator::fabric::{
    Access, Armed, Cq, Interrupt, Key, Path, ProcessId, Qp, QpState, Ring, State, Subject,
};
use ferroce_emulator::{Errno, Result, model};
use ferroce_kernel_abi::mlx5::{self, UAR_BLUEFLAME, UAR_BYTES, control, cqe_kind, opcode};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const SQ: u64 = 0x1000;
const CQ: u64 = 0x2000;
const DOORBELL_RECORD: u64 = 0x3000;
const SOURCE: u64 = 0x4000;
const SINK: u64 = 0x4100;
const MEMORY_BYTES: usize = 0x5000;

#[derive(Clone, Copy)]
struct GuestMemory<'a>(&'a RefCell<Vec<u8>>);

impl GuestMemory<'_> {
    fn store(&self, address: u64, bytes: &[u8]) {
        self.0.borrow_mut()[address as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn load(&self, address: u64, length: usize) -> Vec<u8> {
        self.0.borrow()[address as usize..][..length].to_vec()
    }
}

impl DmaRead for GuestMemory<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.load(address, bytes.len()));
        Ok(())
    }
}

impl Dma for GuestMemory<'_> {
    unsafe fn write_in_order(&self, parts: &[(u64, &[u8])]) -> Result<()> {
        parts.iter().for_each(|(address, bytes)| self.store(*address, bytes));
        Ok(())
    }

    unsafe fn push(&self, source: &[Span], sink: &[Span]) -> Result<()> {
        let ([source], [sink]) = (source, sink) else { return Err(Errno::INVAL) };
        self.store(sink.address, &self.load(source.address, source.length));
        Ok(())
    }

    unsafe fn pull(&self, source: &[Span], sink: &[Span]) -> Result<()> {
        // SAFETY: both sides are the one buffer.
        unsafe { self.push(source, sink) }
    }

    fn is_accessible(&self, _: Span, _: bool) -> bool {
        true
    }
}

struct Guest<'a> {
    memory: GuestMemory<'a>,
    interrupts: Vec<(Subject, u32)>,
    /// What the program does while the card pauses. With it, the card is strict.
    in_pause: Option<&'a dyn Fn(Pause)>,
}

impl Interrupts for Guest<'_> {
    fn interrupt(&mut self, _: &mut State, _: ProcessId, interrupt: Interrupt) {
        self.interrupts.push((interrupt.subject, interrupt.number));
    }

    fn set_timer(&mut self, _: u64, qpn: u32) {
        panic!("QP {qpn:#x} got no answer");
    }
}

impl<'a> Host for Guest<'a> {
    type Fabric = Box<State>;
    type Memory = GuestMemory<'a>;

    fn memory(&mut self, _: ProcessId) -> Result<GuestMemory<'a>> {
        Ok(self.memory)
    }

    fn is_strict(&self) -> bool {
        self.in_pause.is_some()
    }

    fn pause(&mut self, pause: Pause) {
        self.in_pause.inspect(|act| act(pause));
    }
}

struct Uar(Vec<AtomicU64>);

impl Doorbells for Uar {
    fn registers(&self, address: u64, words: usize) -> &[AtomicU64] {
        &self.0[address as usize / 8..][..words]
    }
}

/// A QP that is connected to itself, and an armed CQ. Gives their numbers.
fn add_queues(fabric: &mut State, owner: ProcessId) -> (u32, u32) {
    let ring = |address| Ring { address, entries: 4, stride: 64 };
    let cqn = fabric.cqs.insert(owner, Cq { ring: ring(CQ), armed: Armed::Any, ..Cq::new_zeroed() }).unwrap();
    let destination = fabric.device(0).ports[0].gids[3].address;
    let path = Path { port: 1, global: true, source_index: 3, destination, ..Path::new_zeroed() };
    let (qpn, mut qp) = (fabric.qps.vacant().unwrap(), Qp::new_zeroed());
    (qp.state, qp.path, qp.send_cq, qp.receive_cq) = (QpState::ReadyToSend, path, cqn, cqn);
    (qp.send.ring, qp.send.record) = (ring(SQ), DOORBELL_RECORD);
    (qp.attributes.port_num, qp.attributes.path_mtu, qp.attributes.dest_qp_num) = (1, 3, qpn);
    qp.attributes.qp_access_flags = Access::REMOTE_WRITE.bits();
    fabric.qps.put(qpn, owner, qp);
    (qpn, cqn)
}

/// A fabric with one device, whose queues belong to the process that it gives.
fn fabric_of(model: &str) -> (Box<State>, ProcessId) {
    let mut fabric = State::new_box_zeroed().unwrap();
    TopologyEditor::of(&mut fabric).add_device(model::find(model).unwrap()).unwrap();
    (fabric, ProcessId::read_from_bytes(1u32.as_bytes()).unwrap())
}

/// Has a ConnectX-5 write "hello" from [`SOURCE`] to [`SINK`]. Gives the numbers of the QP and the CQ.
fn write_hello(guest: &mut Guest) -> (u32, u32) {
    let (memory, (mut fabric, owner)) = (guest.memory, fabric_of("cx5"));
    let (qpn, cqn) = add_queues(&mut fabric, owner);
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
    let region = Key { access, start: SOURCE, target: SOURCE, length: 0x1000, ..Key::new_zeroed() };
    let key = region.value(fabric.keys.insert(owner, region).unwrap());

    let control = mlx5::Control {
        opcode: opcode::WRITE,
        qpn_segments: (qpn << 8 | 3).into(),
        flags: control::SIGNALED,
        ..FromZeros::new_zeroed()
    };
    let remote = mlx5::RemoteAddress { address: SINK.into(), rkey: key.into(), reserved: 0.into() };
    let data = mlx5::DataPointer { address: SOURCE.into(), length: 5.into(), lkey: key.into() };
    memory.store(SOURCE, b"hello");
    memory.store(SQ, &[control.as_bytes(), remote.as_bytes(), data.as_bytes()].concat());
    memory.store(DOORBELL_RECORD + 4, &1u32.to_be_bytes());
    let uar = Uar((0..UAR_BYTES / 8).map(|_| AtomicU64::new(0)).collect());
    uar.0[UAR_BLUEFLAME / 8].store(u64::read_from_prefix(control.as_bytes()).unwrap().0, Relaxed);

    // SAFETY: every address is an index into the guest's memory, which is checked.
    unsafe { Engine::new(&mut fabric, guest, owner) }.doorbell(Posted::Send(qpn), &uar);
    (qpn, cqn)
}

#[test]
fn a_doorbell_moves_the_data_writes_a_cqe_and_raises_an_interrupt() {
    let bytes = RefCell::new(vec![0; MEMORY_BYTES]);
    let memory = GuestMemory(&bytes);
    let mut guest = Guest { memory, interrupts: Vec::new(), in_pause: None };
    let (qpn, cqn) = write_hello(&mut guest);

    let cqe = mlx5::Cqe::read_from_bytes(&memory.load(CQ, 64)).unwrap();
    assert_eq!(memory.load(SINK, 6), b"hello\0");
    assert_eq!(
        (cqe.kind_owner >> 4, cqe.opcode_qpn.get()),
        (cqe_kind::SENT, u32::from(opcode::WRITE) << 24 | qpn)
    );
    assert_eq!(guest.interrupts, [(Subject::Completion, cqn)]);
}

#[test]
fn a_strict_card_pauses_with_all_of_a_cqe_written_but_its_owner_byte() {
    let (bytes, seen) = (RefCell::new(vec![0xff; MEMORY_BYTES]), RefCell::new(Vec::new()));
    let memory = GuestMemory(&bytes);
    let look = |pause| seen.borrow_mut().push((pause == Pause::BeforeOwnerByte, memory.load(CQ, 64)));
    write_hello(&mut Guest { memory, interrupts: Vec::new(), in_pause: Some(&look) });
    assert_ne!(memory.load(CQ + 63, 1), [0xff]);
    assert_eq!(*seen.borrow(), [(true, [memory.load(CQ, 63), vec![0xff]].concat())]);
}

#[test]
fn hns_flushes_only_the_receives_that_were_in_the_record_when_it_was_sampled() {
    let bytes = RefCell::new(vec![0; MEMORY_BYTES]);
    let (memory, (mut fabric, owner)) = (GuestMemory(&bytes), fabric_of("hip09"));
    let (qpn, cqn) = add_queues(&mut fabric, owner);
    let receives = &mut fabric.qps[qpn].receive;
    (receives.ring, receives.record) =
        (Ring { address: SOURCE, entries: 4, stride: 16 }, DOORBELL_RECORD + 8);
    let announce = |count: u32| memory.store(DOORBELL_RECORD + 8, count.as_bytes());
    announce(1);
    let post_another = |pause| _ = (pause == Pause::BeforeFlush).then(|| announce(2));
    let mut guest = Guest { memory, interrupts: Vec::new(), in_pause: Some(&post_another) };
    for flushed in [1, 2] {
        // SAFETY: every address is an index into the guest's memory, which is checked.
        unsafe { Engine::new(&mut fabric, &mut guest, owner) }.change_state(qpn, QpState::Error);
        assert_eq!(fabric.cqs[cqn].produced, flushed);
    }
}
