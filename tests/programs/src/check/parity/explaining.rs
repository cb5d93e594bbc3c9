//! Explaining a failed post or completion harms no program, and a repeat costs nothing.
//!
//! Each check meets every [`Failure`] for the first time in its process, which is when ferroce prints.

use std::ffi::c_int;
use std::io::Result;
use std::thread;

use ferroce_tests::fixture::{Apis, last_explanation};

use super::failures::{FAILING_ID, Failing, Failure};
use super::stack::StackMeter;
use super::standard_error::BadStream;
use super::system_calls::Counter;

const MOST_STACK_BYTES: usize = 4096;
const PTHREAD_CANCEL_ENABLE: c_int = 0;
const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old_state: *mut c_int) -> c_int;
}

/// Asserts that this thread's last explanation is of this failure, on this QP.
#[track_caller]
fn assert_explained(failure: Failure, qpn: u32) {
    let text = last_explanation().unwrap_or_default();
    let mut facts = vec![failure.cause()];
    facts.extend((failure != Failure::SrqFull).then(|| format!("QP {qpn:#x}")));
    facts.extend((!facts[0].contains("full")).then(|| format!("wr_id {FAILING_ID:#x}")));
    assert!(facts.iter().all(|fact| text.contains(fact)), "{failure:?}: {text:?} lacks one of {facts:?}");
}

/// The call returns its result, whatever standard error is, and the explanation is kept.
pub fn bad_standard_error(apis: Apis, name: &str) -> Result<()> {
    let stream = BadStream::new(name)?;
    for &failure in Failure::all() {
        let (failing, mut met) = (Failing::prepare(apis, failure, 1)?, false);
        println!("meeting {failure:?}");
        stream.during(|| met = failing.meet(0))?;
        assert!(met, "{failure:?}");
        assert_explained(failure, failing.qps[0].number());
    }
    Ok(())
}

/// A thread with a cancellation pending comes back from the call, and can still be cancelled.
pub fn cancellation(apis: Apis) -> Result<()> {
    for &failure in Failure::all() {
        let failing = Failing::prepare(apis, failure, 2)?;
        println!("meeting {failure:?}");
        let cancelled = || {
            let mut state = -1;
            // SAFETY: the cancellation is deferred, and is disabled again before this thread reaches a cancellation
            // point. If the provider has one, the unwinding aborts the process, which is this check's failure.
            let met = unsafe {
                libc::pthread_cancel(libc::pthread_self());
                let met = failing.meet(0);
                pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
                met
            };
            (met, state)
        };
        let outcome = thread::scope(|scope| scope.spawn(cancelled).join().expect("the thread"));
        assert_eq!(outcome, (true, PTHREAD_CANCEL_ENABLE), "{failure:?}");
        assert!(failing.meet(1), "{failure:?}, on another thread");
    }
    Ok(())
}

/// A failure takes at most 4 KiB of stack, the first time and again.
pub fn small_stack(apis: Apis) -> Result<()> {
    let (meter, mut most) = (StackMeter::install(), 0);
    for &failure in Failure::all() {
        let failing = Failing::prepare(apis, failure, 2)?;
        for index in 0..2 {
            let mut met = false;
            let bytes = meter.used_by(&mut || met = failing.meet(index));
            println!("{failure:?}, time {}: {bytes} bytes of stack", index + 1);
            assert!(met, "{failure:?}");
            assert_explained(failure, failing.qps[index].number());
            most = most.max(bytes);
        }
    }
    assert!(most <= MOST_STACK_BYTES, "a failure took {most} bytes of stack");
    Ok(())
}

/// After the first QP's failure, those of all others make no system call. The last one is still explained on demand,
/// even once its QP has gone.
pub fn repeats(apis: Apis) -> Result<()> {
    const QPS: usize = 100;
    let prepared = Failure::all().iter().map(|&failure| Failing::prepare(apis, failure, QPS));
    let (prepared, counter) = (prepared.collect::<Result<Vec<_>>>()?, Counter::install());
    let query = counter.during(|| _ = prepared[0].qps[0].query(0));
    assert!(query.contains(&(Counter::COMMAND, 1)), "the counter misses commands: {query:?}");
    let mut costly = Vec::new();
    for (&failure, failing) in Failure::all().iter().zip(&prepared) {
        assert!(failing.meet(0), "{failure:?}");
        let mut met = 0;
        let calls = counter.during(|| met = (1..QPS - 1).filter(|&index| failing.meet(index)).count());
        assert_eq!(met, QPS - 2, "{failure:?}");
        assert_explained(failure, failing.qps[QPS - 2].number());
        costly.extend((!calls.is_empty()).then_some((failure, calls)));
    }
    assert!(costly.is_empty(), "repeats made system calls, as (number, count): {costly:?}");
    for (&failure, failing) in Failure::all().iter().zip(prepared) {
        let qpn = failing.qps[QPS - 1].number();
        assert!(failing.meet(QPS - 1), "{failure:?}");
        drop(failing);
        assert_explained(failure, qpn);
    }
    Ok(())
}
