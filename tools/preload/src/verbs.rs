//! Runs the device when a call into the provider returns.
//!
//! A store to a BAR page that is ordinary memory wakes nobody. So we wrap the function pointers
//! through which `verbs.h` reaches any provider. The wrappers tell which queue was touched:
//! what the device does, it reads from the doorbells, records and rings.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use ferroce_emulator::fabric::Subject;
use ferroce_emulator::linux::ProcessMemory;
use ferroce_emulator::linux::checkers::data_path_call;
use ferroce_emulator::linux::descriptors;
use ferroce_emulator::linux::strict::{Postings, Site, WorkRequest};
use ferroce_emulator::linux::uverbs::UverbsFile;
use ferroce_emulator::linux::{ProviderCall, Touched};
use ferroce_emulator::probe::Marker;
use ferroce_emulator::{Few, Kernel, report};
use ferroce_verbs_abi::{ibv_ah_attr, ibv_context, ibv_cq_ex, ibv_device, ibv_qp, ibv_qp_ex, verbs_context};

use crate::{libibverbs, postings};

/// A thread that finds this many empty CQs in a row lets others run, since it may be waiting for them.
const EMPTY_POLLS_PER_YIELD: u32 = 32;

/// Every wrapped function has up to four integer or pointer arguments, and at most such a result.
type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> usize;

#[derive(Clone, Copy)]
enum Verb {
    Send,
    Bind,
    StartSend,
    SetSge,
    SetSgeList,
    SetInlineData,
    CompleteSend,
    Receive,
    SharedReceive,
    Arm,
    Poll,
    StartPoll,
    CreateCq,
    ReadClock,
}

const VERBS: usize = Verb::ReadClock as usize + 1;
/// How many different functions the providers of one process may have for one verb.
const VARIANTS: usize = 64;

/// What each wrapper calls. Tying it to the wrapper, not to a queue, needs no lock and no clean-up.
static ORIGINALS: [[AtomicUsize; VARIANTS]; VERBS] =
    [const { [const { AtomicUsize::new(0) }; VARIANTS] }; VERBS];

macro_rules! wrappers {
    ($verb:ident) => { wrappers!($verb: 0 1 2 3 4 5 6 7) };
    ($verb:ident: $($high:literal)*) => { [$(wrappers!($verb, $high: 0 1 2 3 4 5 6 7)),*] };
    ($verb:ident, $high:literal: $($low:literal)*) => { [$({
        unsafe extern "C" fn wrapper(first: usize, second: usize, third: usize, fourth: usize) -> usize {
            // SAFETY: `wrap` put us in the place of a function of this verb.
            unsafe { call(first, second, third, fourth, Verb::$verb, $high * 8 + $low) }
        }
        wrapper
    }),*] };
}

static WRAPPERS: [[[Function; 8]; 8]; VERBS] = [
    wrappers!(Send),
    wrappers!(Bind),
    wrappers!(StartSend),
    wrappers!(SetSge),
    wrappers!(SetSgeList),
    wrappers!(SetInlineData),
    wrappers!(CompleteSend),
    wrappers!(Receive),
    wrappers!(SharedReceive),
    wrappers!(Arm),
    wrappers!(Poll),
    wrappers!(StartPoll),
    wrappers!(CreateCq),
    wrappers!(ReadClock),
];

/// Replaces a function pointer by its wrapper, unless it is null or already is one.
///
/// # Safety
/// `place` must hold a provider's function for `verb`.
unsafe fn wrap<T>(place: *mut Option<T>, verb: Verb) {
    // SAFETY: a function pointer is one aligned word, which other threads may be reading.
    let place = unsafe { AtomicUsize::from_ptr(place.cast()) };
    let (function, wrappers) = (place.load(Acquire), WRAPPERS[verb as usize].as_flattened());
    if function == 0 {
        return;
    }
    for (original, &wrapper) in ORIGINALS[verb as usize].iter().zip(wrappers) {
        if function == wrapper as usize {
            return;
        }
        if original.compare_exchange(0, function, AcqRel, Acquire).err().is_none_or(|known| known == function)
        {
            let _ = place.compare_exchange(function, wrapper as usize, AcqRel, Acquire);
            return;
        }
    }
    report(format!(
        "a provider has more than {VARIANTS} functions for one verb, so some doorbells go unseen"
    ));
}

/// # Safety
/// The arguments must be those of `verb`.
#[inline(never)]
unsafe fn call(
    first: usize,
    second: usize,
    third: usize,
    fourth: usize,
    verb: Verb,
    variant: usize,
) -> usize {
    // SAFETY: `wrap` stored a function here before it published the wrapper. The first argument is the
    // object of the verb, and an `ibv_qp_ex` starts with its `ibv_qp`.
    unsafe {
        let original =
            std::mem::transmute::<usize, Function>(ORIGINALS[verb as usize][variant].load(Acquire));
        let run = || original(first, second, third, fourth);
        let (qpn, builder) = (|| (*(first as *const ibv_qp)).qp_num, first as *mut ibv_qp_ex);
        let receives = |result| postings::of_receives(second, third, result);
        match verb {
            Verb::Send => {
                ringing(Touched::Send(qpn()), run, |_| 0, |result| postings::of_sends(second, third, result))
            }
            Verb::Bind => ringing(Touched::Send(qpn()), run, |_| 0, |_| Few::new()),
            Verb::Receive => ringing(Touched::Receive(qpn()), run, |_| 0, receives),
            Verb::SharedReceive => {
                let count = |result| postings::accepted_receives(second, third, result).count() as u32;
                ringing(Touched::SharedReceive(first as u64), run, count, receives)
            }
            Verb::Arm => ringing(Touched::Arm(first as u64), run, |_| second as u32, |_| Few::new()),
            Verb::StartSend => {
                let result = run();
                wrap_builder(builder);
                result
            }
            Verb::SetSge => {
                // Its last argument is a length of 32 bits.
                (fourth as u32 != 0).then(|| postings::note_built(builder, Some(third as u64)));
                run()
            }
            Verb::SetSgeList => {
                postings::first_address(third as _, second)
                    .inspect(|&address| postings::note_built(builder, Some(address)));
                run()
            }
            Verb::SetInlineData => {
                postings::note_built(builder, None);
                run()
            }
            Verb::CompleteSend => ringing(
                Touched::Send(qpn()),
                run,
                |_| 0,
                |result| {
                    if result == 0 { postings::take_built(builder) } else { Few::new() }
                },
            ),
            Verb::Poll => polling(run, 0),
            Verb::StartPoll => polling(run, libc::ENOENT),
            Verb::CreateCq => {
                let cq = run() as *mut ibv_cq_ex;
                if !cq.is_null() {
                    wrap(&raw mut (*cq).start_poll, Verb::StartPoll);
                }
                cq as usize
            }
            Verb::ReadClock => {
                descriptors::get_as::<UverbsFile>((*(first as *const ibv_context)).cmd_fd)
                    .inspect(|file| file.tick());
                run()
            }
        }
    }
}

/// Wraps the functions of a QP that has just started a batch. Providers change them with the state of the QP.
///
/// # Safety
/// `qp` must be a live QP.
unsafe fn wrap_builder(qp: *mut ibv_qp_ex) {
    // SAFETY: each field holds the provider's function for its verb.
    unsafe {
        wrap(&raw mut (*qp).wr_complete, Verb::CompleteSend);
        if Kernel::current().is_some_and(Kernel::is_strict) {
            // Whatever is left is of a batch that was aborted or refused.
            postings::take_built(qp);
            wrap(&raw mut (*qp).wr_set_sge, Verb::SetSge);
            wrap(&raw mut (*qp).wr_set_sge_list, Verb::SetSgeList);
            wrap(&raw mut (*qp).wr_set_inline_data, Verb::SetInlineData);
            wrap(&raw mut (*qp).wr_set_inline_data_list, Verb::SetInlineData);
        }
    }
}

/// From the call's result, `argument` gives [`ProviderCall::argument`], and `requests` gives what it has posted.
#[inline(always)]
fn ringing(
    touched: Touched,
    run: impl FnOnce() -> usize,
    argument: impl FnOnce(c_int) -> u32,
    requests: impl FnOnce(c_int) -> Few<WorkRequest>,
) -> usize {
    let mut call = ProviderCall::begin();
    let (result, errno) = (data_path_call(run), crate::errno().get());
    call.argument = argument(result as c_int);
    if let Some(kernel) = Kernel::current() {
        let requests =
            kernel.is_strict().then(|| requests(result as c_int)).filter(|requests| !requests.is_empty());
        let postings = requests.map(|requests| Postings { requests, site: Site::here() });
        kernel.after_call(touched, &call, postings.as_ref());
    }
    crate::errno().set(errno);
    result
}

fn polling(poll: impl FnOnce() -> usize, empty: c_int) -> usize {
    thread_local!(static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) });
    let kernel = Kernel::current();
    // Before the poll, so that "empty" is fresh: libfabric acts on a disconnection next, and drops the CQ's entries.
    if EMPTY_POLLS.get() == EMPTY_POLLS_PER_YIELD {
        EMPTY_POLLS.set(0);
        kernel.inspect(|kernel| kernel.expect_polls());
        rustix::thread::sched_yield();
    }
    kernel.inspect(|kernel| kernel.collect_cqes());
    let result = data_path_call(poll);
    kernel.inspect(|kernel| kernel.read_ahead());
    kernel
        .filter(|kernel| kernel.is_strict())
        .inspect(|kernel| kernel.after_strict_poll(result as c_int == empty));
    EMPTY_POLLS.set(if result as c_int == empty { EMPTY_POLLS.get() + 1 } else { 0 });
    result
}

/// # Safety
/// `context` must be an open context.
unsafe fn wrap_context(context: *mut ibv_context) {
    // SAFETY: libibverbs ends each `verbs_context` with its `ibv_context`, and has had these fields
    // at these distances from it since release 28.
    unsafe {
        let operations = &raw mut (*context).ops;
        wrap(&raw mut (*operations).post_send, Verb::Send);
        wrap(&raw mut (*operations).bind_mw, Verb::Bind);
        wrap(&raw mut (*operations).post_recv, Verb::Receive);
        wrap(&raw mut (*operations).post_srq_recv, Verb::SharedReceive);
        wrap(&raw mut (*operations).req_notify_cq, Verb::Arm);
        wrap(&raw mut (*operations).poll_cq, Verb::Poll);
        let extended = context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
        wrap(&raw mut (*extended).create_cq_ex, Verb::CreateCq);
        wrap(&raw mut (*extended).query_rt_values, Verb::ReadClock);
    }
}

/// Wraps what a queue's `user_handle` leads to, if that is a libibverbs object.
///
/// This is how we find the contexts that `mlx5dv_open_device`, `ibv_import_device` or a `dlsym` opened.
///
/// # Safety
/// If the handle leads to an open context, it must be the address of that kind of queue.
pub(crate) unsafe fn adopt(user: &ProcessMemory, subject: Subject, user_handle: u64) {
    // A CQ, a QP and an SRQ each start with their context, which a provider may not have filled in yet.
    let context_of = |object: u64| {
        let context: u64 = user.get(object).ok()?;
        let field = |offset: usize| context.wrapping_add(offset as u64);
        let extended = user.get::<u64>(field(offset_of!(ibv_context, abi_compat))) == Ok(u64::MAX);
        let descriptor = user.get(field(offset_of!(ibv_context, cmd_fd))).ok().filter(|_| extended)?;
        descriptors::get_as::<UverbsFile>(descriptor).map(|_| context as *mut ibv_context)
    };
    let Some(context) = context_of(user_handle) else { return };
    // SAFETY: it has the marks of an open context of ours.
    unsafe { wrap_context(context) };
    // SAFETY: the context is open.
    if let (Subject::Qp, Some(library)) = (subject, unsafe { libibverbs::of_context(context) }) {
        // SAFETY: libibverbs requires a QP's `user_handle` to be its `ibv_qp`.
        unsafe {
            let qp = (library.qp_to_qp_ex)(user_handle as *mut ibv_qp);
            if !qp.is_null() {
                wrap(&raw mut (*qp).wr_start, Verb::StartSend);
            }
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    let Some(real) = libibverbs::open_device(device) else {
        return crate::answer(Err(ferroce_emulator::Errno::NOSYS));
    };
    // SAFETY: the program's own call, passed on, and its result.
    unsafe {
        let context = real(device);
        if !context.is_null() && Kernel::current().is_some_and(|kernel| !kernel.null_nic) {
            wrap_context(context);
        }
        context
    }
}

/// Providers whose kernel driver makes no address handles ask this for a peer's MAC. libibverbs would ask the
/// machine's own neighbour table, and send a probe. Its query of the source GID is made here too, and its many calls
/// to netlink count as one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_resolve_eth_l2_from_gid(
    context: *mut ibv_context,
    address: *mut ibv_ah_attr,
    mac: *mut [u8; 6],
    vlan: *mut u16,
) -> c_int {
    // SAFETY: the provider's own call, with an open context and an optional place for the VLAN.
    unsafe {
        let Some(library) = libibverbs::of_context(context) else { return -libc::ENOSYS };
        let Some(file) = descriptors::get_as::<UverbsFile>((*context).cmd_fd) else {
            return (library.resolve_eth_l2_from_gid)(context, address, mac, vlan);
        };
        let ibv_ah_attr { port_num, grh, .. } = *address;
        let failure = (library.query_gid)(context, port_num, grh.sgid_index.into(), &mut [0; 2]);
        if failure != 0 {
            return failure;
        }
        let found = Marker::around(|| Some(file.neighbour(port_num, grh.sgid_index, grh.dgid.raw)));
        match found.unwrap_or(Err(ferroce_emulator::Errno::NOSYS)) {
            Ok(found) => *mac = found,
            Err(error) => {
                crate::errno().set(error.raw_os_error());
                return -error.raw_os_error();
            }
        }
        if let Some(vlan) = vlan.as_mut() {
            *vlan = u16::MAX;
        }
    }
    0
}
