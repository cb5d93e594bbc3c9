//! Markdown tables, padded so that they also read well on a terminal.

use super::{Emulator, Nic, Report};

/// The first column is text, and the others are figures.
fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).max(3);
    let widths: [usize; N] = std::array::from_fn(width);
    rows.insert(
        1,
        std::array::from_fn(|column| "-".repeat(widths[column] - 1) + if column == 0 { "-" } else { ":" }),
    );
    let line = |row: &[String; N]| {
        let cell = |(column, (text, &width))| match column {
            0 => format!("| {text:<width$} "),
            _ => format!("| {text:>width$} "),
        };
        row.iter().zip(&widths).enumerate().map(cell).collect::<String>() + "|\n"
    };
    rows.iter().map(line).collect::<String>() + "\n"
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
            nic.data.len().to_string(),
            times(summary.geometric_mean),
            times(summary.geometric_mean_against_stock_best),
            times(summary.geometric_mean_on_shared_core),
            times(summary.worst),
            summary.short_of_goal.to_string(),
        ])
    };
    let rows: Vec<_> = report.nics.iter().filter_map(row).collect();
    if !rows.is_empty() {
        text += "How many times as fast as stock, by geometric mean. An everyday case is marked (e), and one that never had\n\
                 its core to itself (s). One is marked * if it is neither twice as fast as stock nor within 25% of its floor.\n\n";
        text += &table(
            [
                "NIC",
                "everyday cases",
                "cases in all",
                "all cases",
                "against stock's best",
                "on a shared core",
                "worst case",
                "marked *",
            ],
            rows,
        );
    }
    if let Some(bytes) = report.stripped_library_bytes {
        text += &format!("The stripped `libferroce.so` is {} KiB.\n\n", bytes / 1024);
    }
    text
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
            summary.far_from_safe_floor.to_string(),
        ])
    };
    let rows: Vec<_> = report.nics.iter().filter_map(row).collect();
    if rows.is_empty() {
        return String::new();
    }
    let head = ["NIC", "floor", "against stock's best", "safe floor", "against stock's best", "marked †"];
    String::from(
        "What the floors would score over all cases. A case that is marked * is also marked † if it is not within 25% of its\n\
         safe floor.\n\n",
    ) + &table(head, rows)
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
                figure(row.ferroce_ns),
                figure(row.floor_ns),
                figure(row.safe_floor_ns),
                times(row.speedup()),
                row.instructions.map_or(String::new(), |counts| {
                    counts.map(|count| count.map_or("-".into(), |count| format!("{count:.0}"))).join(" / ")
                }),
            ]
        });
        text += &table(
            [
                "ns per request or completion",
                "stock",
                "stock's best",
                "ferroce",
                "floor",
                "safe floor",
                "speed-up",
                "instructions",
            ],
            rows,
        );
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
        text += &table(head, rows.chain([load]));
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
        text += &table(["stock / ferroce", "µs to make and destroy", "pinned bytes", "other bytes"], rows);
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
    let crowd = emulator.crowd_gb_per_s.iter().copied();
    format!(
        "## The emulator against loopback TCP\n\n{}\
         - `ferroce run --emulate {} -- ibv_devinfo` takes {:.1} ms.\n\
         - An idle fabric with open queues uses {:.0} µs of CPU time a second.\n\
         - When {} processes run `ib_write_bw` at once, the slowest pair moves {:.2} GB/s and the fastest {:.2}.\n\n",
        table([&emulator.model, "emulator", "TCP (qperf)", "gain", "floor"], latencies.chain(rates)),
        emulator.model,
        emulator.start_ms,
        emulator.idle_cpu_us_per_s,
        2 * crowd.len(),
        crowd.clone().fold(f64::INFINITY, f64::min),
        crowd.fold(0.0, f64::max),
    )
}
