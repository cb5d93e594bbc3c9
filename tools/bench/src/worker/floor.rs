//! Puts the floor's queues in the place of the stock provider's.

use super::{Fixture, NullNic};
use crate::case::Timed;
use anyhow::{Result, bail};
use ferroce_floor::{Family, Polled};
use ferroce_verbs::abi::{ibv_context, ibv_qp_cap};
use ferroce_verbs::{CqEx, Handle};
use std::cell::UnsafeCell;
use std::sync::Arc;

/// Keeps a floor object, and the stock objects that own its rings.
struct Kept<T>(UnsafeCell<T>);

// SAFETY: the floor is used by one thread at a time.
unsafe impl<T> Send for Kept<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Kept<T> {}

fn keep<T: 'static>(owned: &mut Vec<Arc<dyn Send + Sync>>, value: T) -> *mut T {
    let kept = Arc::new(Kept(value.into()));
    owned.push(kept.clone());
    kept.0.get()
}

/// The same away from the start of a page. On Zen 3 a load from there waits for every `sfence` before it.
fn keep_inside_page<T: 'static>(owned: &mut Vec<Arc<dyn Send + Sync>>, value: T) -> *mut T {
    #[repr(C, align(4096))]
    struct Page<T>([u8; 1024], T);
    // SAFETY: `keep` has just made it.
    unsafe { &raw mut (*keep(owned, Page([0; 1024], value))).1 }
}

extern "C" fn nothing<T>(_: *mut T) -> i32 {
    0
}

/// Replaces a fixture's queues with the floor's, or the `safe` floor's.
pub fn take_over(fixture: &mut Fixture, nic: &NullNic, safe: bool) -> Result<()> {
    let family = match fixture.device.split('_').next() {
        Some("mlx5") => Family::Mlx5,
        Some("mlx4") => Family::Mlx4,
        Some("hns") => Family::Hns,
        _ => bail!("there is no floor for {}", fixture.device),
    };
    let case = fixture.case;
    let polled = match case.timed {
        Timed::Receives | Timed::ReceiveCompletions => Polled::Receives,
        Timed::EmptyPolls => Polled::Nothing,
        _ => Polled::Sends,
    };
    fixture.builder = case.extended && case.timed == Timed::Sends;
    let (calls, queues) = ((nic.floor)(family, case.shape(), polled, safe), &mut fixture.queues[0]);
    let (sges, max_inline_data) = super::fixture::most_data(&case);
    let sizes = ibv_qp_cap { max_send_sge: sges, max_recv_sge: sges, max_inline_data, ..Default::default() };
    let (mut owned, mut qps) = (Vec::new(), Vec::new());
    keep(&mut owned, queues.clone());
    let context = keep_inside_page(&mut owned, ibv_context { ops: calls.operations, ..Default::default() });
    // SAFETY: the NIC vouches for the rings. Each floor object starts with, or holds, the C object, and `owned` keeps them all.
    unsafe {
        for qp in &queues.qps {
            qps.push(keep(&mut owned, calls.qp(context, (qp.number(), &sizes), nic.layout(qp)?, case.srq)));
        }
        let cq = keep_inside_page(&mut owned, calls.cq(&qps));
        let owned: Arc<dyn Send + Sync> = Arc::new(owned);
        let parents = || vec![owned.clone()];
        queues.cq = Handle::adopt(cq.cast(), nothing, parents)?;
        queues.cq_ex = Some(CqEx::assume(queues.cq.clone(), 0));
        if case.srq {
            queues.srq = Some(Handle::adopt(&raw mut (*qps[0]).srq, nothing, parents)?);
        }
        for (qp, floor) in queues.qps.iter_mut().zip(qps) {
            qp.handle = Handle::adopt(floor.cast(), nothing, parents)?;
        }
    }
    Ok(())
}
