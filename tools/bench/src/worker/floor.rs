//! Puts the floor's queues in the place of the stock provider's.

use super::{Fixture, Lacks, NullNic};
use crate::case::{Case, Timed};
use anyhow::{Result, bail, ensure};
use ferroce_floor::{Calls, Family, Polled, RequestKind};
use ferroce_verbs::abi::{ibv_context, ibv_qp_cap};
use ferroce_verbs::{CqEx, Handle};
use std::cell::UnsafeCell;
use std::ffi::{CString, OsString};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

type FindCalls = extern "C" fn(Family, RequestKind, Polled, bool, &mut MaybeUninit<Calls>) -> bool;
// This checks at compile time that `FindCalls` is the type of the function that is loaded.
const _: FindCalls = ferroce_floor::ferroce_floor_calls;

/// The floor's shared library.
pub struct Floor {
    find_calls: FindCalls,
    safe: bool,
}

impl Floor {
    /// Loads the floor, or the `safe` floor.
    pub fn load(path: OsString, safe: bool) -> Result<Self> {
        let path = CString::new(path.into_vec())?;
        // SAFETY: the library is built with this program, and has no constructor. The names are C strings.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            ensure!(!library.is_null(), "cannot load {path:?}");
            let function = libc::dlsym(library, c"ferroce_floor_calls".as_ptr());
            ensure!(!function.is_null(), "{path:?} is not the floor");
            Ok(Self { find_calls: std::mem::transmute::<*mut libc::c_void, FindCalls>(function), safe })
        }
    }

    /// The code for a case on a device, or [`Lacks`].
    pub fn calls(&self, device: &str, case: &Case) -> Result<Calls> {
        let family = match device.split('_').next() {
            Some("mlx5") => Family::Mlx5,
            Some("mlx4") => Family::Mlx4,
            Some("hns") => Family::Hns,
            _ => bail!("there is no floor for {device}"),
        };
        let polled = match case.timed {
            Timed::Receives | Timed::ReceiveCompletions => Polled::Receives,
            Timed::EmptyPolls => Polled::Nothing,
            _ => Polled::Sends,
        };
        let mut calls = MaybeUninit::uninit();
        let found = case.floor_request_kind().is_some_and(|request_kind| {
            (self.find_calls)(family, request_kind, polled, self.safe, &mut calls)
        });
        ensure!(found, Lacks("a floor".into()));
        // SAFETY: the function has said that it wrote them.
        Ok(unsafe { calls.assume_init() })
    }
}

/// Replaces a fixture's queues with the floor's.
///
/// # Safety
/// `calls` are those of the fixture's case. From now on one thread at a time uses the queues, posts only that case's
/// requests, and never overfills them: the floor checks none of this.
pub unsafe fn take_over(fixture: &mut Fixture, nic: &NullNic, calls: &Calls) -> Result<()> {
    /// Owns a floor object, or the stock objects whose rings it uses.
    struct Owned<T>(UnsafeCell<T>);
    // SAFETY: the caller lets one thread at a time use the floor's objects.
    unsafe impl<T> Send for Owned<T> {}
    // SAFETY: no method reaches the contents through a shared reference.
    unsafe impl<T> Sync for Owned<T> {}

    /// Keeps an object away from the start of a page. On Zen 3 a load from there waits for every earlier `sfence`.
    #[repr(C, align(4096))]
    struct InsidePage<T>([u8; 1024], T);

    fn keep<T: 'static>(owned: &mut Vec<Arc<dyn Send + Sync>>, value: T) -> *mut T {
        let kept = Arc::new(Owned(value.into()));
        owned.push(kept.clone());
        kept.0.get()
    }

    extern "C" fn no_destructor<T>(_: *mut T) -> i32 {
        0
    }

    let (case, queues) = (fixture.case, &mut fixture.queues[0]);
    fixture.builder = case.extended && case.timed == Timed::Sends;
    let (sges, max_inline_data) = super::fixture::most_data(&case);
    let sizes = ibv_qp_cap { max_send_sge: sges, max_recv_sge: sges, max_inline_data, ..Default::default() };
    let (mut owned, mut qps) = (Vec::new(), Vec::new());
    keep(&mut owned, queues.clone());
    // SAFETY: the NIC reports where the live rings are. Each floor object starts with, or holds, the C object, and
    // `owned` keeps them all.
    unsafe {
        let device = (*fixture.context.raw()).device;
        let context = ibv_context { device, ops: calls.operations, ..Default::default() };
        let context = &raw mut (*keep(&mut owned, InsidePage([0; 1024], context))).1;
        for qp in &queues.qps {
            qps.push(keep(&mut owned, calls.qp(context, (qp.number(), &sizes), nic.layout(qp)?, case.srq)));
        }
        let cq = &raw mut (*keep(&mut owned, InsidePage([0; 1024], calls.cq(&qps)))).1;
        let owned: Arc<dyn Send + Sync> = Arc::new(owned);
        let parents = || vec![owned.clone()];
        queues.cq = Handle::adopt(cq.cast(), no_destructor, parents)?;
        queues.cq_ex = Some(CqEx::assume(queues.cq.clone(), 0));
        if case.srq {
            queues.srq = Some(Handle::adopt(&raw mut (*qps[0]).srq, no_destructor, parents)?);
        }
        for (qp, floor) in queues.qps.iter_mut().zip(qps) {
            qp.handle = Handle::adopt(floor.cast(), no_destructor, parents)?;
        }
    }
    Ok(())
}
