//! Takes one NIC through the cases, with the workers in turn.

use crate::case::{self, Case};
use crate::protocol::{Command, Control, Footprint, Object, Reply, Role, Sample};
use crate::report::{ControlRow, DataRow, MemoryRow, Nic};
use crate::workers::WorkerProcess;
use crate::{Args, Part, tracer};
use anyhow::{Context, Result, bail, ensure};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

/// How much is sampled. Each pass sets every case up anew, so that no one memory layout decides.
#[derive(Clone, Copy)]
struct Effort {
    passes: usize,
    rounds: usize,
    batches: usize,
}

impl Effort {
    fn for_case(self, case: &Case) -> Self {
        Self { batches: self.batches.div_ceil(if case.is_slow() { 8 } else { 1 }), ..self }
    }

    /// How many batches on a core that is not shared a case should have.
    fn quiet_batches_wanted(self) -> usize {
        self.passes * self.rounds * self.batches / 2
    }
}

/// Shows on standard error how far a stage has come: in place on a terminal, and else by quarters.
pub fn progress(stage: &str, done: usize, total: usize) {
    if std::io::stderr().is_terminal() {
        let bar = "#".repeat(done * 30 / total);
        eprint!("\r\x1b[K{stage} [{bar:<30}] {done}/{total}{}", if done == total { "\n" } else { "" });
    } else if done == 0 || done * 4 / total != (done - 1) * 4 / total {
        eprintln!("{stage}: {done}/{total}");
    }
}

/// Each role's samples of one case, or why it has none.
#[derive(Default)]
struct Samples {
    by_role: [Vec<Sample>; Role::COUNT],
    lacks: Option<String>,
}

impl Samples {
    /// One pass: every worker prepares, and they take turns. Without stock there is nothing to compare.
    fn gather(&mut self, workers: &mut [&mut WorkerProcess], prepare: Command, effort: Effort) -> Result<()> {
        let mut ready = Vec::new();
        for worker in workers {
            match worker.ask(prepare)? {
                Reply::Lacks(reason) if worker.role == Role::Stock => {
                    self.lacks = Some(reason);
                    return Ok(());
                }
                Reply::Lacks(reason) if worker.role == Role::Ferroce => {
                    self.lacks = Some(format!("ferroce lacks {reason}"))
                }
                Reply::Lacks(_) => {}
                _ => ready.push(worker),
            }
        }
        for _ in 0..effort.rounds {
            ready.rotate_left(1);
            for worker in ready.iter_mut() {
                let Reply::Samples(samples) = worker.ask(Command::Round(effort.batches))? else {
                    bail!("no samples")
                };
                self.by_role[worker.role as usize].extend(samples);
            }
        }
        ready.iter_mut().try_for_each(|worker| worker.ask(Command::Finish).map(drop))
    }

    /// The lowest gauge reading (instructions per cycle) that counts as an unshared core, judging by these samples.
    fn quiet_gauge(&self) -> f64 {
        let mut readings = Vec::from_iter(self.by_role.iter().flatten().filter_map(|sample| sample.gauge));
        readings.sort_by(|a, b| b.total_cmp(a));
        // Not the highest: an interrupt raises a reading now and then.
        readings.get(readings.len() / 32).map_or(0.0, |reading| reading * GAUGE_TOLERANCE)
    }

    /// The fewest batches that any role ran while the gauge read at least `gauge`.
    fn quiet_batches(&self, gauge: f64) -> usize {
        let quiet = |samples: &Vec<Sample>| samples.iter().filter(|sample| is_quiet(sample, gauge)).count();
        self.by_role.iter().filter(|samples| !samples.is_empty()).map(quiet).min().unwrap_or(usize::MAX)
    }

    /// The mean of the samples between two quantiles, which is finer than the clock's step.
    fn time(&mut self, role: Role, (low, high): (f64, f64)) -> Option<f64> {
        let samples = &mut self.by_role[role as usize];
        samples.sort_by(|a, b| a.ns.total_cmp(&b.ns));
        let rank = |quantile: f64| (samples.len() as f64 * quantile) as usize;
        let kept = samples.get(rank(low)..=rank(high))?;
        Some(kept.iter().map(|sample| sample.ns).sum::<f64>() / kept.len() as f64)
    }
}

fn is_quiet(sample: &Sample, gauge: f64) -> bool {
    sample.gauge.is_none_or(|reading| reading >= gauge)
}

/// A busy sibling thread lowers the gauge by a sixth or more.
const GAUGE_TOLERANCE: f64 = 0.93;
/// A case that lacks quiet batches gets more passes, up to this many times the usual number.
const PATIENCE: usize = 10;
/// No extra pass is begun once those of one NIC have taken this long.
const EXTRA_TIME: Duration = Duration::from_secs(15);

/// The quantiles that are averaged. They are low, because interrupts and other processes only add time.
const UNDISTURBED: (f64, f64) = (0.05, 0.25);
/// Two threads are judged by the median, because their fastest batches are those without contention.
const TYPICAL: (f64, f64) = (0.4, 0.6);

/// Measures an emulated model, or else the machine's own NIC.
pub fn nic(args: &Args, model: Option<&str>) -> Result<Nic> {
    let mut workers = vec![
        WorkerProcess::start(args, model, Role::Stock)?,
        WorkerProcess::start(args, model, Role::Ferroce)?,
    ];
    let hello = workers[0].hello.clone();
    if args.wants(Part::Data) && args.baseline.is_some() {
        workers.push(WorkerProcess::start(args, model, Role::Baseline)?);
    }
    let wants_all_roles = args.wants(Part::Data) && !args.everyday;
    if wants_all_roles && ["mlx5", "hns"].iter().any(|family| hello.device.starts_with(family)) {
        workers.push(WorkerProcess::start(args, model, Role::StockBest)?);
    }
    if wants_all_roles && model.is_some() {
        workers.push(WorkerProcess::start(args, model, Role::Floor)?);
        workers.push(WorkerProcess::start(args, model, Role::SafeFloor)?);
    }
    let effort = match (args.quick, model) {
        (true, _) => Effort { passes: 1, rounds: 1, batches: 3 },
        (false, Some(_)) => Effort { passes: 6, rounds: 2, batches: 32 },
        (false, None) => Effort { passes: 1, rounds: 4, batches: 16 },
    };
    let mut nic = Nic {
        name: model.map_or(hello.device, String::from),
        emulated: model.is_some(),
        rdma_core: hello.rdma_core,
        ..Default::default()
    };
    if args.wants(Part::Data) {
        let wanted = |case: &Case| {
            let name = case.to_string().to_lowercase();
            let is_named = args.cases.iter().any(|text| name.contains(&text.trim().to_lowercase()));
            (args.cases.is_empty() || is_named) && (!args.everyday || case.is_everyday())
        };
        let cases: Vec<_> = case::table(
            hello.max_inline.min(workers[1].hello.max_inline),
            if args.quick { 1024 } else { 16_384 },
        )
        .into_iter()
        .filter(wanted)
        .collect();
        ensure!(!cases.is_empty(), "no case has {:?} in its name; --quick shows them all", args.cases);
        let start = |role| WorkerProcess::start(args, model, role);
        data_path(&mut nic, (&mut workers, start), &cases, effort, args.gauge * GAUGE_TOLERANCE)?;
        if args.wants(Part::Profile) {
            profile(&mut nic, &mut workers, &cases)?;
        }
    }
    if args.wants(Part::Control) {
        control_path(&mut nic, args, model, effort)?;
    }
    drop(workers);
    if args.wants(Part::Memory) {
        memory(&mut nic, args, model)?;
    }
    Ok(nic)
}

fn data_path(
    nic: &mut Nic,
    (workers, start): (&mut [WorkerProcess], impl Fn(Role) -> Result<WorkerProcess>),
    cases: &[Case],
    effort: Effort,
    mut gauge: f64,
) -> Result<()> {
    let (stage, total) = (format!("{} data path", nic.name), effort.passes * cases.len());
    let mut all: Vec<Samples> = cases.iter().map(|_| Samples::default()).collect();
    let mut extra_passes_end = None;
    for step in 0..total * if effort.passes > 1 { PATIENCE } else { 1 } {
        if step < total {
            progress(&stage, step, total);
            // At some addresses a branch is always mispredicted, so each pass has new processes.
            if step != 0 && step.is_multiple_of(cases.len()) {
                workers.iter_mut().try_for_each(|worker| start(worker.role).map(|new| *worker = new))?;
            }
        } else if Instant::now() > *extra_passes_end.get_or_insert_with(|| Instant::now() + EXTRA_TIME) {
            break;
        }
        let (pass, case, samples) =
            (step / cases.len(), &cases[step % cases.len()], &mut all[step % cases.len()]);
        let effort = effort.for_case(case);
        // Thousands of QPs take long to make, and already span many layouts, so one pass takes all of their rounds.
        let worth = if case.qps > case::BATCH { effort.passes } else { 1 };
        let is_due = pass < effort.passes || samples.quiet_batches(gauge) < effort.quiet_batches_wanted();
        if pass == 0 || samples.lacks.is_none() && pass.is_multiple_of(worth) && is_due {
            let safe =
                |worker: &&mut WorkerProcess| worker.role != Role::StockBest || !case.threads.concurrent();
            samples.gather(
                &mut workers.iter_mut().filter(safe).collect::<Vec<_>>(),
                Command::Prepare(*case),
                Effort { rounds: effort.rounds * worth, ..effort },
            )?;
            gauge = gauge.max(samples.quiet_gauge());
        }
    }
    progress(&stage, total, total);
    nic.gauge = gauge / GAUGE_TOLERANCE;
    for (case, mut samples) in cases.iter().zip(all) {
        let on_shared_core = samples.quiet_batches(gauge) <= effort.for_case(case).quiet_batches_wanted() / 8;
        let mut shared = Samples::default();
        for (samples, shared) in samples.by_role.iter_mut().zip(&mut shared.by_role) {
            shared.extend(samples.iter().filter(|sample| !is_quiet(sample, gauge)));
            samples.retain(|sample| on_shared_core || is_quiet(sample, gauge));
        }
        let shared_ns = shared.time(Role::Stock, TYPICAL).zip(shared.time(Role::Ferroce, TYPICAL));
        let (name, concurrent) = (case.to_string(), case.threads.concurrent());
        let [stock, stock_best_ns, ferroce, baseline_ns, floor_ns, safe_floor_ns] =
            [Role::Stock, Role::StockBest, Role::Ferroce, Role::Baseline, Role::Floor, Role::SafeFloor].map(
                |role| samples.time(role, if concurrent && !role.is_floor() { TYPICAL } else { UNDISTURBED }),
            );
        match stock.zip(ferroce) {
            Some((stock_ns, ferroce_ns)) => nic.data.push(DataRow {
                name,
                everyday: case.is_everyday(),
                concurrent,
                on_shared_core,
                speedup_on_shared_core: shared_ns.map(|(stock, ferroce)| stock / ferroce),
                stock_ns,
                stock_best_ns,
                ferroce_ns,
                baseline_ns,
                floor_ns,
                safe_floor_ns,
                instructions: None,
            }),
            None => nic.left_out.push((name, samples.lacks.unwrap_or_default())),
        }
    }
    nic.summarise();
    Ok(())
}

/// Counts the instructions of the cases that have one kind of request.
fn profile(nic: &mut Nic, workers: &mut [WorkerProcess], cases: &[Case]) -> Result<()> {
    let (stage, total) = (format!("{} profile", nic.name), nic.data.len());
    for (step, row) in nic.data.iter_mut().enumerate() {
        progress(&stage, step, total);
        let is_counted = |case: &&Case| case.to_string() == row.name && case.is_profiled();
        let Some(case) = cases.iter().find(is_counted) else { continue };
        let mut counts = [None; Role::COUNT];
        for worker in
            workers.iter_mut().filter(|worker| !matches!(worker.role, Role::StockBest | Role::Baseline))
        {
            if let Reply::Done = worker.ask(Command::Prepare(*case))? {
                // Warm-up: the counted calls must find every lock biased to the worker.
                worker.ask(Command::Round(16))?;
                counts[worker.role as usize] = tracer::count_instructions(worker)?;
                worker.ask(Command::Finish)?;
            }
        }
        let each = |role: Role| counts[role as usize].map(|count| f64::from(count) / case.per_call as f64);
        row.instructions = Some([Role::Stock, Role::Ferroce, Role::Floor, Role::SafeFloor].map(each));
    }
    progress(&stage, total, total);
    Ok(())
}

fn control_path(nic: &mut Nic, args: &Args, model: Option<&str>, effort: Effort) -> Result<()> {
    let operations = [
        (Control::OpenDevice, "open and close a device"),
        (Control::QpLife, "create, connect and destroy a QP"),
        (Control::RegisterMr, "register and deregister an MR"),
        (Control::CreateAh, "create and destroy an AH"),
    ];
    let stage = format!("{} control path", nic.name);
    let start = || {
        anyhow::Ok([
            WorkerProcess::start(args, model, Role::Stock)?,
            WorkerProcess::start(args, model, Role::Ferroce)?,
        ])
    };
    let mut all = operations.map(|_| Samples::default());
    nic.load_us = [f64::INFINITY; 2];
    // Two processes that run the same code differ by a few per cent, so each pass has new ones.
    let passes = effort.passes * effort.rounds;
    for pass in 0..passes {
        progress(&stage, pass, passes);
        let mut workers = start()?;
        nic.load_us = [0, 1].map(|side| nic.load_us[side].min(workers[side].hello.load_us));
        for ((operation, _), samples) in operations.iter().zip(&mut all) {
            samples.gather(&mut workers.each_mut(), Command::PrepareControl(*operation), effort)?;
        }
    }
    let mut workers = start()?;
    for ((operation, name), mut samples) in operations.into_iter().zip(all) {
        let Some(times) =
            samples.time(Role::Stock, UNDISTURBED).zip(samples.time(Role::Ferroce, UNDISTURBED))
        else {
            nic.left_out.push((name.into(), samples.lacks.unwrap_or_default()));
            continue;
        };
        let mut calls = [None; 2];
        for (worker, calls) in workers.iter_mut().zip(&mut calls) {
            worker.ask(Command::PrepareControl(operation))?;
            *calls = tracer::count_system_calls(worker)?;
            worker.ask(Command::Finish)?;
        }
        nic.control.push(ControlRow { name: name.into(), ns: times.into(), system_calls: calls });
    }
    progress(&stage, passes, passes);
    Ok(())
}

fn memory(nic: &mut Nic, args: &Args, model: Option<&str>) -> Result<()> {
    let (scale, attempts) = if args.quick { (100, 1) } else { (1000, 2) };
    let populations = [
        (Object::Cq(255), 5 * scale),
        (Object::Cq(4095), scale),
        (Object::Qp(64, 1), 5 * scale),
        (Object::Qp(64, 1), 50 * scale),
        (Object::Qp(512, 4), scale),
    ];
    let stage = format!("{} memory", nic.name);
    for (step, (object, count)) in populations.into_iter().enumerate() {
        progress(&stage, step, populations.len());
        // A new process each time, whose allocators hold nothing from before.
        let once =
            |role| match WorkerProcess::start(args, model, role)?.ask(Command::Populate(object, count))? {
                Reply::Footprint(footprint) => Ok(footprint),
                other => bail!("cannot make {count} of {object}: {other:?}"),
            };
        let best = |role| -> Result<Footprint> {
            let all = (0..attempts).map(|_| once(role)).collect::<Result<Vec<_>>>()?;
            all.into_iter().min_by(|a, b| a.ns.total_cmp(&b.ns)).context("no attempt")
        };
        nic.memory.push(MemoryRow {
            object: object.to_string(),
            count,
            stock: best(Role::Stock)?,
            ferroce: best(Role::Ferroce)?,
        });
    }
    progress(&stage, populations.len(), populations.len());
    Ok(())
}
