//! The control path: the time, system calls and memory that making objects takes.

use super::Worker;
use super::rounds::answer;
use crate::protocol::{Command, Control, Footprint, Object, Reply};
use anyhow::{Context as _, Result};
use ferroce_emulator::probe::Marker;
use ferroce_verbs::abi::*;
use ferroce_verbs::*;
use std::time::Instant;

/// Serves the rounds of one operation. Each undoes what it makes.
pub fn serve(worker: &Worker, operation: Control) -> Result<Reply> {
    let context = worker.open()?;
    let device =
        devices()?.into_iter().find(|device| device.name() == context.name()).context("no device")?;
    let (pd, path, buffer) = (context.alloc_pd()?, context.local_path(1)?, Buffer::new(1 << 16)?);
    let spec = QpSpec::new(IBV_QPT_RC, &context.create_cq(256, None)?);
    // As in any program with a connection open, this is not the context's first QP.
    let _first = pd.create_qp(&spec)?;
    let once = || match operation {
        Control::OpenDevice => device.open()?.destroy(),
        Control::QpLife => {
            let qp = pd.create_qp(&spec)?;
            qp.connect(&path, qp.number())?;
            qp.handle.destroy()
        }
        Control::RegisterMr => pd.register(&buffer, ALL_ACCESS)?.handle.destroy(),
        Control::CreateAh => pd.create_ah(&path.address)?.destroy(),
    };
    once().map_err(|error| super::Lacks(error.to_string()))?;
    answer(|command| {
        if let Command::Round(count) = command {
            let time = |_| {
                let start = Instant::now();
                once().map(|()| start.elapsed().as_nanos() as f64)
            };
            return Ok((0..count).map(time).collect::<Result<_, _>>()?);
        }
        let mark_calls = |on| worker.null_nic.iter().for_each(|nic| nic.mark_calls(on));
        mark_calls(true);
        Marker::Start.emit();
        let outcome = once();
        Marker::End.emit();
        mark_calls(false);
        Ok(outcome.map(|()| Vec::new())?)
    })
}

/// Private writable memory in use: all that is mapped, less what the allocator holds free.
fn memory_in_use() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmData:")?.trim().strip_suffix(" kB"));
    // SAFETY: mallinfo2 has no preconditions.
    Ok(field.context("no VmData")?.parse::<f64>()? * 1024.0 - unsafe { libc::mallinfo2() }.fordblks as f64)
}

/// Makes `count` objects, and says what each cost.
pub fn populate(worker: &Worker, object: Object, count: usize) -> Result<Reply> {
    let context = worker.open()?;
    let (pd, path) = (context.alloc_pd()?, context.local_path(1)?);
    let spec = QpSpec::new(IBV_QPT_RC, &context.create_cq(256, None)?);
    let pinned = || worker.null_nic.as_ref().map_or(0.0, |nic| nic.pinned_bytes() as f64);
    let mut kept = Vec::with_capacity(count);
    let (pinned_before, memory_before, start) = (pinned(), memory_in_use()?, Instant::now());
    for _ in 0..count {
        kept.push(match object {
            Object::Cq => context.create_cq(255, None)?.keep(),
            Object::Qp => {
                pd.create_qp(&spec).and_then(|qp| qp.connect(&path, qp.number()).map(|()| qp.keep()))?
            }
        });
    }
    let (making, pinned, memory) =
        (start.elapsed(), pinned() - pinned_before, memory_in_use()? - memory_before);
    let start = Instant::now();
    drop(kept);
    let [ns, pinned_bytes, other_bytes] =
        [(making + start.elapsed()).as_nanos() as f64, pinned, memory - pinned]
            .map(|total| total / count as f64);
    Ok(Reply::Footprint(Footprint { ns, pinned_bytes, other_bytes }))
}
