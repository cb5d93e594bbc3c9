//! Markdown tables, padded so that they also read well on a terminal.

use super::{Emulator, Nic, Report};

const ABNORMAL_CASES: [&str; 5] = [
    "post_send write, refused by a full queue",
    "poll_cq write, 16 a call, 256 QPs, error completion",
    "poll_cq receive, 16 a call, flushed",
    "post_srq_recv in disorder",
    "post_recv 256 QPs, a worker's first post",
];

/// The first column is text, and the others are figures. A column without any is left out.
fn table(head: &[&str], rows: impl IntoIterator<Item = impl Into<Vec<String>>>) -> String {
    let head = head.iter().map(ToString::to_string).collect();
    let rows: Vec<Vec<String>> = [head].into_iter().chain(rows.into_iter().map(Into::into)).collect();
    let mut lines = vec![String::new(); rows.len() + 1];
    for column in (0..rows[0].len()).filter(|&column| rows[1..].iter().any(|row| !row[column].is_empty())) {
        let width = rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
        let rule = "-".repeat(width - 1) + if column == 0 { "-" } else { ":" };
        let cells = [&rows[0][column], &rule].into_iter().chain(rows[1..].iter().map(|row| &row[column]));
        for (line, text) in lines.iter_mut().zip(cells) {
            *line += &if column == 0 { format!("| {text:<width$} ") } else { format!("| {text:>width$} ") };
        }
    }
    lines.join("|\n") + "|\n\n"
}

fn figure(value: impl Into<Option<f64>>) -> String {
    value.into().map_or(String::new(), |value| format!("{value:.1}"))
}

fn times(ratio: impl Into<Option<f64>>) -> String {
    ratio.into().map_or(String::new(), |ratio| format!("{ratio:.2}×"))
}

/// Everything, with the summary last, where a terminal leaves it in view.
pub fn tables(report: &Report) -> String {
    let mut text = details(report) + &floors(report) + &summary(report);
    if report.nics.iter().any(|nic| nic.emulated) {
        text += "An emulated doorbell is ordinary memory: the PCIe write of a real one, the same for both providers, is \
                 not in these figures.";
    }
    text
}

pub fn summary(report: &Report) -> String {
    let mut text = format!("Measured on {}", report.machine);
    text += &report
        .nics
        .first()
        .map_or(".\n\n".into(), |nic| format!(", against rdma-core {}.\n\n", nic.rdma_core));
    let row = |nic: &Nic| {
        let summary = nic.summary.as_ref()?;
        Some([
            nic.name.clone(),
            times(summary.geometric_mean_of_everyday_cases),
            times(summary.geometric_mean),
            times(summary.geometric_mean_against_stock_best),
            times(summary.geometric_mean_on_shared_core),
            times(summary.worst),
            nic.data.len().to_string(),
        ])
    };
    let rows: Vec<_> = report.nics.iter().filter_map(row).collect();
    if !rows.is_empty() {
        text += "How many times as fast as stock ferroce is, by geometric mean:\n\n";
        let head = [
            "NIC",
            "everyday cases",
            "all cases",
            "against stock's best",
            "on a shared core",
            "worst case",
            "cases",
        ];
        text += &table(&head, rows);
    }
    for nic in &report.nics {
        let slower = nic.data.iter().filter(|row| row.speedup() < 1.0);
        let names: Vec<_> = slower.map(|row| format!("`{}` ({})", row.name, times(row.speedup()))).collect();
        if !names.is_empty() {
            text += &format!("Slower than stock on {}: {}.\n\n", nic.name, names.join("; "));
        }
    }
    text += &baseline(report);
    if let Some(bytes) = report.stripped_library_bytes {
        text += &format!("The stripped `libferroce.so` is {} KiB.\n\n", bytes / 1024);
    }
    text
}

fn baseline(report: &Report) -> String {
    let row = |nic: &Nic| {
        let summary = nic.summary.as_ref()?;
        let everyday = summary.geometric_mean_of_everyday_cases_against_baseline;
        Some([nic.name.clone(), times(everyday), times(summary.geometric_mean_against_baseline?)])
    };
    let rows: Vec<_> = report.nics.iter().filter_map(row).collect();
    if rows.is_empty() {
        return String::new();
    }
    String::from("How many times as fast as the baseline ferroce is, by geometric mean:\n\n")
        + &table(&["NIC", "everyday cases", "all cases"], rows)
}

/// One case of each abnormal condition, with a column for each NIC.
pub fn abnormal_cases(report: &Report) -> String {
    let row = |name: &str| {
        let cell = |nic: &Nic| {
            let row = nic.data.iter().find(|row| row.name == name);
            row.map_or(String::new(), |row| format!("{} / {}", figure(row.stock_ns), figure(row.ferroce_ns)))
        };
        [format!("`{name}`")].into_iter().chain(report.nics.iter().map(cell)).collect::<Vec<_>>()
    };
    let head: Vec<_> =
        ["ns, stock / ferroce"].into_iter().chain(report.nics.iter().map(|nic| &*nic.name)).collect();
    table(&head, ABNORMAL_CASES.map(row))
}

/// What the floors would score in ferroce's place.
pub fn floors(report: &Report) -> String {
    let row = |nic: &Nic| {
        let summary = nic.summary.as_ref()?;
        Some([
            nic.name.clone(),
            times(summary.geometric_mean_of_floor?),
            times(summary.geometric_mean_of_floor_against_stock_best),
            times(summary.geometric_mean_of_safe_floor),
            times(summary.geometric_mean_of_safe_floor_against_stock_best),
            summary.short_of_goal.to_string(),
            summary.far_from_safe_floor.to_string(),
        ])
    };
    let rows: Vec<_> = report.nics.iter().filter_map(row).collect();
    if rows.is_empty() {
        return String::new();
    }
    let head = [
        "NIC",
        "floor",
        "against stock's best",
        "safe floor",
        "against stock's best",
        "marked *",
        "marked †",
    ];
    String::from(
        "How many times as fast as stock the floors are, over the cases that have one. A case is marked * if ferroce is neither\n\
         twice as fast as stock nor within 25% of the floor, and also † if it is not within 25% of the safe floor.\n\n",
    ) + &table(&head, rows)
}

pub fn details(report: &Report) -> String {
    report.nics.iter().map(nic).chain(report.emulator.iter().map(emulator)).collect()
}

fn nic(nic: &Nic) -> String {
    let mut text = format!("## {}\n\n", nic.name);
    if !nic.data.is_empty() {
        let rows = nic.data.iter().map(|row| {
            [
                format!(
                    "`{}`{}{}{}{}",
                    row.name,
                    if row.everyday { " (e)" } else { "" },
                    if row.on_shared_core { " (s)" } else { "" },
                    if row.short_of_goal() { " *" } else { "" },
                    if row.far_from_safe_floor() { "†" } else { "" }
                ),
                figure(row.stock_ns),
                figure(row.stock_best_ns),
                figure(row.baseline_ns),
                figure(row.ferroce_ns),
                figure(row.floor_ns),
                figure(row.safe_floor_ns),
                times(row.speedup()),
                times(row.against_baseline()),
                row.instructions.map_or(String::new(), |counts| {
                    counts.map(|count| count.map_or("-".into(), |count| format!("{count:.0}"))).join(" / ")
                }),
            ]
        });
        text += &table(
            &[
                "ns per request or completion",
                "stock",
                "stock's best",
                "baseline",
                "ferroce",
                "floor",
                "safe floor",
                "speed-up",
                "against baseline",
                "instructions",
            ],
            rows,
        );
        text += "(e) is an everyday case, and (s) one that never had its core to itself.\n\n";
    }
    if !nic.control.is_empty() {
        let rows = nic.control.iter().map(|row| {
            let [stock, ferroce] =
                row.system_calls.map(|count| count.map_or(String::new(), |count| count.to_string()));
            [row.name.clone(), figure(row.ns[0] / 1e3), figure(row.ns[1] / 1e3), stock, ferroce]
        });
        let [stock, ferroce] = nic.load_us.map(figure);
        let load =
            ["load libibverbs and list devices, once".into(), stock, ferroce, String::new(), String::new()];
        let head =
            ["Control path", "stock, µs", "ferroce, µs", "stock, system calls", "ferroce, system calls"];
        text += &table(&head, rows.chain([load]));
    }
    if !nic.memory.is_empty() {
        let rows = nic.memory.iter().map(|row| {
            let both = |value: fn(&crate::protocol::Footprint) -> String| {
                format!("{} / {}", value(&row.stock), value(&row.ferroce))
            };
            [
                format!("{}, one of {}", row.object, row.count),
                both(|each| figure(each.ns / 1e3)),
                both(|each| format!("{:.0}", each.pinned_bytes)),
                both(|each| format!("{:.0}", each.other_bytes)),
            ]
        });
        text += &table(&["stock / ferroce", "µs to make and destroy", "pinned bytes", "other bytes"], rows);
    }
    let (ours, theirs): (Vec<_>, Vec<_>) =
        nic.left_out.iter().partition(|(_, reason)| reason.starts_with("ferroce"));
    if !theirs.is_empty() {
        let names: Vec<_> = theirs.iter().map(|(name, _)| format!("`{name}`")).collect();
        text += &format!("Left out, as they cannot run on this NIC: {}.\n\n", names.join("; "));
    }
    text + &ours.iter().map(|(name, reason)| format!("Left out: `{name}`: {reason}.\n\n")).collect::<String>()
}

fn emulator(emulator: &Emulator) -> String {
    let against = |name: String, ours: f64, tcp: f64, gain: f64, floor: Option<f64>| {
        [name, format!("{ours:.2}"), format!("{tcp:.2}"), times(gain), figure(floor)]
    };
    let (tcp_us, tcp_gb) = (emulator.tcp_latency_us, emulator.tcp_gb_per_s);
    let latencies = emulator.latency_us.iter().map(|(name, us)| {
        against(format!("`{name}`, median µs"), *us, tcp_us, tcp_us / us, emulator.floor_latency_us)
    });
    let rates = emulator.gb_per_s.iter().map(|(name, gb)| {
        against(format!("`{name}`, 64 KiB, GB/s"), *gb, tcp_gb, gb / tcp_gb, emulator.floor_gb_per_s)
    });
    let concurrent = emulator.concurrent_gb_per_s.iter().copied();
    format!(
        "## The emulator against loopback TCP\n\n{}\
         - `ferroce run --emulate {} -- ibv_devinfo` takes {:.1} ms.\n\
         - An idle fabric with open queues uses {:.0} µs of CPU time a second.\n\
         - When {} processes run `ib_write_bw` at once, the slowest pair moves {:.2} GB/s and the fastest {:.2}.\n\n",
        table(&[&emulator.model, "emulator", "TCP (qperf)", "gain", "floor"], latencies.chain(rates)),
        emulator.model,
        emulator.start_ms,
        emulator.idle_cpu_us_per_s,
        2 * concurrent.len(),
        concurrent.clone().fold(f64::INFINITY, f64::min),
        concurrent.fold(0.0, f64::max),
    )
}
