//! What happens to a process while its queues are busy.

use std::ffi::CString;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, io, thread};

use ferroce_tests::fixture::Fixture;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;

use super::loopback::{self, Loopback};

/// The mappings that a child does not get.
fn kept_from_children() -> io::Result<Vec<Range<u64>>> {
    let (mut kept, mut range) = (Vec::new(), 0..0);
    let hexadecimal = |text: &str| u64::from_str_radix(text.split(' ').next()?, 16).ok();
    for line in fs::read_to_string("/proc/self/smaps")?.lines() {
        if let Some((Some(start), Some(end))) =
            line.split_once('-').map(|(start, end)| (hexadecimal(start), hexadecimal(end)))
        {
            range = start..end;
        } else if line.starts_with("VmFlags:") && line.split(' ').any(|flag| flag == "dc") {
            kept.push(range.clone());
        }
    }
    Ok(kept)
}

/// The first and last bytes of a QP's rings, and its doorbell records.
fn device_addresses(qp: &Qp) -> Vec<u64> {
    let layout = crate::emulator::layout(qp);
    let rings =
        [layout.send, layout.receive, layout.completions[0], layout.extended_sges, layout.srq_indexes];
    let places = rings
        .iter()
        .filter(|ring| ring.entries != 0)
        .flat_map(|ring| [ring.address, ring.range().end as u64 - 1, ring.record]);
    places.filter(|&address| address != 0).collect()
}

fn open_files() -> io::Result<Vec<PathBuf>> {
    fs::read_dir("/proc/self/fd")?.map(|entry| fs::read_link(entry?.path())).collect()
}

/// Runs `child` in a child of `fork`, which then exits as programs do.
fn in_child(child: impl FnOnce() -> io::Result<()>) {
    // SAFETY: the child uses only what it makes itself, and the status is writable.
    unsafe {
        let (process, mut status) = (libc::fork(), -1);
        if process == 0 {
            child().unwrap();
            process::exit(0);
        }
        assert_eq!((libc::waitpid(process, &mut status, 0), status), (process, 0));
    }
}

pub fn fork() -> io::Result<()> {
    let (fork_safe, stop) = (env::var_os("RDMAV_FORK_SAFE").is_some(), AtomicBool::new(false));
    let descriptors = open_files()?.len().to_string();
    let context = loopback::open()?;
    let before = kept_from_children()?;
    let (mut busy, mut idle) = (Loopback::new(&context)?, Loopback::new(&context)?);
    let pd = context.alloc_pd()?;
    let sharing = pd.create_qp(&QpSpec {
        srq: Some(pd.create_srq(8, 1)?),
        ..QpSpec::new(IBV_QPT_RC, &idle.fixture.send_cq)
    })?;
    let _ = idle.fixture.send_cq.resize(1000);

    let kept = kept_from_children()?;
    let is_kept = |address: u64| kept.iter().any(|range| range.contains(&address));
    for address in [&busy.qp, &idle.qp, &sharing].into_iter().flat_map(device_addresses) {
        assert_eq!(is_kept(address), fork_safe, "the ring or record at {address:#x}");
    }
    assert!(
        ![busy.qp.raw() as u64, busy.fixture.send_cq.raw() as u64].into_iter().any(is_kept),
        "a child needs the heap"
    );

    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Relaxed) {
                busy.exchange(10);
            }
        });
        for _ in 0..5 {
            in_child(|| Ok(()));
            in_child(|| Loopback::new(&loopback::open()?).map(|mut own| own.exchange(50)));
            in_child(|| {
                Err(Command::new(env::current_exe()?).args(["stress", "inherited", &descriptors]).exec())
            });
            idle.exchange(50);
        }
        stop.store(true, Relaxed);
    });
    drop((busy, idle, sharing, pd, context));
    assert!(kept_from_children()?.iter().all(|range| before.contains(range)), "pages stay marked");
    println!("forked, with rings kept from children: {fork_safe}");
    Ok(())
}

/// After `exec`: nothing of the device is left open, and it can be used anew.
pub fn inherited(descriptors: usize) -> io::Result<()> {
    let open = open_files()?;
    assert_eq!(open.len(), descriptors, "{open:?}");
    Loopback::new(&loopback::open()?).map(|mut own| own.exchange(50))
}

/// libibverbs keeps pointers into a provider, so that must outlast `dlclose`.
pub fn dlclose(path: &str) -> io::Result<()> {
    library()?;
    let (path, mut loopbacks) = (CString::new(path)?, Vec::new());
    for _ in 0..3 {
        // SAFETY: the path is a C string.
        let provider = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
        assert!(!provider.is_null());
        loopbacks.push(Loopback::new(&loopback::open()?)?);
        // A failure leaves an explanation with its thread, which ends after the `dlclose`.
        thread::scope(|scope| {
            let (cq, provider) = (&loopbacks[0].fixture.send_cq, provider as usize);
            scope.spawn(move || {
                assert!(cq.resize(-1).is_err());
                // SAFETY: the handle is open.
                assert_eq!(unsafe { libc::dlclose(provider as _) }, 0);
            });
        });
        loopbacks.push(Loopback::new(&loopback::open()?)?);
        loopbacks.iter_mut().for_each(|loopback| loopback.exchange(20));
    }
    println!("outlasted dlclose");
    Ok(())
}

const THREADS: usize = 4;

pub fn exit() -> io::Result<()> {
    static BUSY: Barrier = Barrier::new(THREADS + 1);
    let context = loopback::open()?;
    for _ in 0..THREADS {
        let mut loopback = Loopback::new(&context)?;
        thread::spawn(move || {
            loopback.exchange(20);
            BUSY.wait();
            loopback.exchange(usize::MAX);
        });
    }
    extern "C" fn linger() {
        thread::sleep(std::time::Duration::from_millis(20));
    }
    // SAFETY: the handler only sleeps, so that the threads run on while the process is taken down.
    unsafe { libc::atexit(linger) };
    BUSY.wait();
    println!("leaving busy threads");
    Ok(())
}

/// Keeps busy until someone removes the device.
pub fn removal() -> io::Result<()> {
    let (context, gone, busy) = (loopback::open()?, AtomicBool::new(false), Barrier::new(THREADS + 1));
    let mut loopbacks = (0..THREADS).map(|_| Loopback::new(&context)).collect::<io::Result<Vec<_>>>()?;
    thread::scope(|scope| {
        for loopback in &mut loopbacks {
            scope.spawn(|| {
                loopback.exchange(20);
                busy.wait();
                while loopback.exchange_while(|| !gone.load(Relaxed)) {}
            });
        }
        busy.wait();
        println!("busy");
        let event = context.async_event(PATIENCE).unwrap().map(|event| event.event_type);
        gone.store(true, Relaxed);
        assert_eq!(event, Some(IBV_EVENT_DEVICE_FATAL));
    });
    let errno = |result: io::Result<()>| result.err().and_then(|error| error.raw_os_error());
    assert_eq!(errno(context.alloc_pd().map(drop)), Some(libc::EIO));
    let destroyed = env::var_os("RDMAV_ALLOW_DISASSOC_DESTROY").is_none().then_some(libc::EIO);
    for Loopback { qp, fixture: Fixture { send_cq: cq, memory, .. }, .. } in loopbacks {
        assert_eq!(errno(qp.set_state(IBV_QPS_RESET)), Some(libc::EIO));
        // The rings and the doorbell must still be there.
        let _ = (qp.post_send(&mut SendWr::new(0, Op::Write(memory.remote(0)), &[])), cq.arm(false));
        loopback::poll(&cq, false, &mut [ibv_wc::default(); 4]);
        assert_eq!([qp.handle.destroy(), memory.handle.destroy()].map(errno), [destroyed; 2]);
    }
    context.destroy()?;
    println!("outlived the device");
    Ok(())
}
