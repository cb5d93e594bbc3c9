//! The limit on QPs that docs/emulator.md states. It has a process to itself, as it leaves the fabric full.

use ferroce_emulator::fabric::ProcessId;
use ferroce_rig::*;
use zerocopy::FromZeros;

#[test]
fn a_qp_beyond_the_limit_is_refused_with_the_reason() {
    let rig = Rig::new(Card::CX5);
    // Real QPs would need a gigabyte of rings, so all but the last are only entries in the fabric's table.
    let mut machine = KERNEL.lock().unwrap();
    // SAFETY: the records name no memory.
    let fabric = unsafe { machine.fabric_mut() };
    (1..261_888).for_each(|_| _ = fabric.qps.insert(ProcessId::FABRIC, FromZeros::new_zeroed()).unwrap());
    drop(machine);
    let create = || errno(rig.pd.create_qp(&rig.spec(IBV_QPT_RC)));
    let last = create().unwrap();
    assert_eq!(create().unwrap_err(), libc::ENOMEM);
    let reports = std::mem::take(&mut *hold(&SPY.faults));
    assert_eq!(reports, ["the fabric is full: it holds at most 261888 records of kind Qp"]);
    drop(last);
    create().unwrap();
}
