//! Memory windows.

use std::io;

use ferroce_tests::fixture::*;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::{Feature, has_flag, row};

pub const ROWS: &[Feature] = &[
    row("Windows of type 1", type_1).offered_if(|device| has_flag(device, IBV_DEVICE_MEM_WINDOW)),
    row("Windows of type 2, with local invalidate", local_invalidate).offered_if(has_type_2),
    row("Send with invalidate", send_with_invalidate).offered_if(has_type_2),
];

/// Where a window starts in its region.
const OFFSET: usize = 1024;

fn has_type_2(device: &ibv_device_attr_ex) -> bool {
    has_flag(device, IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B)
}

/// Binds a window to a region that has no remote rights of its own, through the responder, and uses it.
fn bound(fixture: &Fixture, kind: ibv_mw_type) -> io::Result<(Connection, Binding, Remote)> {
    let region = fixture.pd.register_new(BUFFER_BYTES, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)?;
    let (window, connection) = (fixture.pd.alloc_mw(kind)?, fixture.connect()?);
    let (rkey, access) = (window.rkey() ^ 1, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
    let mut binding = Binding { window, rkey, region, offset: OFFSET, length: LONG as u64, access };
    if kind == IBV_MW_TYPE_1 {
        connection.responder.bind_mw(1, IBV_SEND_SIGNALED, &binding)?;
        binding.rkey = binding.window.rkey();
    } else {
        connection.responder.post_send(&mut SendWr::new(1, Op::Bind(&binding), &[]))?;
    }
    assert_eq!(connection.successes(1)?[0].opcode, IBV_WC_BIND_MW);
    let target = Remote { rkey: binding.rkey, ..binding.region.remote(OFFSET) };
    connection.write_and_read(target, &|length| binding.region.read(OFFSET, length))?;
    Ok((connection, binding, target))
}

fn type_1(fixture: &Fixture) -> io::Result<()> {
    let (connection, binding, old) = bound(fixture, IBV_MW_TYPE_1)?;
    connection.responder.bind_mw(1, IBV_SEND_SIGNALED, &binding)?;
    connection.successes(1)?;
    let new = Remote { rkey: binding.window.rkey(), ..old };
    connection.write_and_read(new, &|length| binding.region.read(OFFSET, length))?;
    connection.expect_no_access(old)
}

fn local_invalidate(fixture: &Fixture) -> io::Result<()> {
    let (connection, _binding, target) = bound(fixture, IBV_MW_TYPE_2)?;
    connection.responder.post_send(&mut SendWr::new(1, Op::LocalInvalidate(target.rkey), &[]))?;
    assert_eq!(connection.successes(1)?[0].opcode, IBV_WC_LOCAL_INV);
    connection.expect_no_access(target)
}

fn send_with_invalidate(fixture: &Fixture) -> io::Result<()> {
    let (connection, _binding, target) = bound(fixture, IBV_MW_TYPE_2)?;
    let (bytes, source) = connection.load(SHORT);
    let received =
        connection.send(Op::SendInvalidate(target.rkey), &source, &[connection.target.sge(0, SHORT)])?;
    assert_eq!((connection.target.read(0, SHORT), immediate(&received)), (bytes, target.rkey));
    // The stock Soft-RoCE provider passes on the kernel's flag, which is another bit.
    assert!(received.wc_flags & IBV_WC_WITH_INV != 0 || !fixture.context.is_ferroce());
    connection.expect_no_access(target)
}
