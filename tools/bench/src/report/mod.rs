//! The results, as data, as tables and as a page of the manual.

mod chart;
mod tables;

use crate::protocol::Footprint;
use anyhow::Result;
use serde::Serialize;
use std::fs;
use std::path::Path;

pub use tables::tables;

#[derive(Serialize)]
pub struct Report {
    pub machine: String,
    pub nics: Vec<Nic>,
    pub emulator: Option<Emulator>,
    /// `libferroce.so` without its symbols, where `strip` is installed.
    pub stripped_library_bytes: Option<u64>,
}

#[derive(Default, Serialize)]
pub struct Nic {
    pub name: String,
    pub emulated: bool,
    pub rdma_core: String,
    /// What the gauge is taken to read on a core that is not shared.
    pub gauge: f64,
    pub summary: Option<Summary>,
    pub data: Vec<DataRow>,
    pub control: Vec<ControlRow>,
    pub memory: Vec<MemoryRow>,
    /// Stock, then ferroce.
    pub load_us: [f64; 2],
    /// Each case that did not run, with the reason.
    pub left_out: Vec<(String, String)>,
}

#[derive(Serialize)]
pub struct DataRow {
    pub name: String,
    pub everyday: bool,
    /// Two threads ran at once.
    pub concurrent: bool,
    /// Another hardware thread was nearly always busy on the same core.
    pub on_shared_core: bool,
    /// From the batches that ran on a shared core, if there were any.
    pub speedup_on_shared_core: Option<f64>,
    pub stock_ns: f64,
    pub stock_best_ns: Option<f64>,
    pub ferroce_ns: f64,
    pub baseline_ns: Option<f64>,
    pub floor_ns: Option<f64>,
    pub safe_floor_ns: Option<f64>,
    /// For each operation, with the benchmark's own loop: stock, ferroce, the floor and the safe floor.
    pub instructions: Option<[Option<f64>; 4]>,
}

/// Each pair is stock, then ferroce.
#[derive(Serialize)]
pub struct ControlRow {
    pub name: String,
    pub ns: [f64; 2],
    pub system_calls: [Option<u32>; 2],
}

#[derive(Serialize)]
pub struct MemoryRow {
    pub object: String,
    pub count: usize,
    pub stock: Footprint,
    pub ferroce: Footprint,
}

/// How many times as fast as stock ferroce is.
#[derive(Serialize)]
pub struct Summary {
    pub geometric_mean: f64,
    pub geometric_mean_of_everyday_cases: Option<f64>,
    /// How many times as fast as the baseline ferroce is.
    pub geometric_mean_against_baseline: Option<f64>,
    pub geometric_mean_of_everyday_cases_against_baseline: Option<f64>,
    pub geometric_mean_against_stock_best: Option<f64>,
    pub geometric_mean_on_shared_core: Option<f64>,
    /// What the floor would score in ferroce's place.
    pub geometric_mean_of_floor: Option<f64>,
    pub geometric_mean_of_floor_against_stock_best: Option<f64>,
    pub geometric_mean_of_safe_floor: Option<f64>,
    pub geometric_mean_of_safe_floor_against_stock_best: Option<f64>,
    pub worst: f64,
    pub worst_case: String,
    /// Cases of one thread that have a floor, and are neither twice as fast as stock nor within a quarter of that floor.
    pub short_of_goal: usize,
    /// The cases that miss their floor and are not within 25% of their safe floor either.
    pub far_from_safe_floor: usize,
}

#[derive(Default, Serialize)]
pub struct Emulator {
    pub model: String,
    pub tcp_latency_us: f64,
    pub tcp_gb_per_s: f64,
    /// The time of a bare `process_vm_writev`, where that call is allowed.
    pub floor_latency_us: Option<f64>,
    pub floor_gb_per_s: Option<f64>,
    pub latency_us: Vec<(String, f64)>,
    pub gb_per_s: Vec<(String, f64)>,
    pub start_ms: f64,
    pub idle_cpu_us_per_s: f64,
    /// The bandwidth of each pair, when many run at once.
    pub concurrent_gb_per_s: Vec<f64>,
}

impl DataRow {
    fn speedup(&self) -> f64 {
        self.stock_ns / self.ferroce_ns
    }

    fn against_baseline(&self) -> Option<f64> {
        Some(self.baseline_ns? / self.ferroce_ns)
    }

    fn is_near(&self, floor: Option<f64>) -> bool {
        floor.is_some_and(|floor| self.ferroce_ns <= 1.25 * floor)
    }

    fn short_of_goal(&self) -> bool {
        !self.concurrent && self.floor_ns.is_some() && self.speedup() < 2.0 && !self.is_near(self.floor_ns)
    }

    fn far_from_safe_floor(&self) -> bool {
        self.short_of_goal() && self.safe_floor_ns.is_some() && !self.is_near(self.safe_floor_ns)
    }
}

impl Nic {
    /// Works out `summary` from `data`.
    pub fn summarise(&mut self) {
        let mean = |ratio: fn(&DataRow) -> Option<f64>| {
            let logarithms: Vec<f64> = self.data.iter().filter_map(ratio).map(f64::ln).collect();
            (!logarithms.is_empty()).then(|| (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp())
        };
        let worst = self.data.iter().min_by(|a, b| a.speedup().total_cmp(&b.speedup()));
        self.summary = worst.zip(mean(|row| Some(row.speedup()))).map(|(worst, geometric_mean)| Summary {
            geometric_mean,
            geometric_mean_of_everyday_cases: mean(|row| row.everyday.then(|| row.speedup())),
            geometric_mean_against_baseline: mean(DataRow::against_baseline),
            geometric_mean_of_everyday_cases_against_baseline: mean(|row| {
                row.against_baseline().filter(|_| row.everyday)
            }),
            geometric_mean_against_stock_best: mean(|row| Some(row.stock_best_ns? / row.ferroce_ns)),
            geometric_mean_on_shared_core: mean(|row| row.speedup_on_shared_core),
            geometric_mean_of_floor: mean(|row| Some(row.stock_ns / row.floor_ns?)),
            geometric_mean_of_floor_against_stock_best: mean(|row| Some(row.stock_best_ns? / row.floor_ns?)),
            geometric_mean_of_safe_floor: mean(|row| Some(row.stock_ns / row.safe_floor_ns?)),
            geometric_mean_of_safe_floor_against_stock_best: mean(|row| {
                Some(row.stock_best_ns? / row.safe_floor_ns?)
            }),
            worst: worst.speedup(),
            worst_case: worst.name.clone(),
            short_of_goal: self.data.iter().filter(|row| row.short_of_goal()).count(),
            far_from_safe_floor: self.data.iter().filter(|row| row.far_from_safe_floor()).count(),
        });
    }
}

impl Report {
    pub fn new(with_size: bool) -> Result<Self> {
        let processors = fs::read_to_string("/proc/cpuinfo")?;
        let field = |name| {
            processors.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
        };
        let processor = match (field("model name"), field("cpu family")) {
            (Some(name), Some(family)) => format!("{name} (family {family})"),
            _ => std::env::consts::ARCH.to_owned(),
        };
        let kind = if processors.contains(" hypervisor") { "virtual cores" } else { "cores" };
        let machine = format!("{processor}, {} {kind}", std::thread::available_parallelism()?);
        let stripped_library_bytes = with_size.then(stripped_library_bytes).flatten();
        Ok(Self { machine, nics: Vec::new(), emulator: None, stripped_library_bytes })
    }
}

fn stripped_library_bytes() -> Option<u64> {
    let (library, copy) =
        (std::env::current_exe().ok()?.with_file_name("libferroce.so"), tempfile::tempdir().ok()?);
    let stripped = copy.path().join("stripped");
    std::process::Command::new("strip").arg("-o").args([&stripped, &library]).output().ok()?;
    Some(stripped.metadata().ok()?.len())
}

/// Writes `performance.md`, `performance-tables.md` and `performance.svg`.
pub fn write_pages(report: &Report, directory: &Path) -> Result<()> {
    let overview = include_str!("performance.md")
        .replace("{summary}", tables::summary(report).trim_end())
        .replace("{abnormal}", tables::abnormal_cases(report).trim_end());
    let all = include_str!("performance-tables.md")
        .replace("{floors}", tables::floors(report).trim_end())
        .replace("{details}", tables::details(report).trim_end());
    fs::write(directory.join("performance.svg"), chart::draw(report))?;
    fs::write(directory.join("performance-tables.md"), all)?;
    Ok(fs::write(directory.join("performance.md"), overview)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(name: &str, stock_ns: f64, floor_ns: f64) -> DataRow {
        DataRow {
            name: name.into(),
            everyday: name != "at its floor",
            concurrent: false,
            on_shared_core: false,
            speedup_on_shared_core: None,
            stock_ns,
            stock_best_ns: None,
            ferroce_ns: 2.0,
            baseline_ns: Some(stock_ns / 2.0),
            floor_ns: Some(floor_ns),
            safe_floor_ns: Some(floor_ns * 1.2),
            instructions: None,
        }
    }

    fn summary(data: Vec<DataRow>) -> Summary {
        let mut nic = Nic { data, ..Default::default() };
        nic.summarise();
        nic.summary.unwrap()
    }

    #[test]
    fn the_safe_floor_takes_no_mark_away() {
        let summary =
            summary(vec![row("near it", 3.0, 1.5), row("far from it", 3.0, 1.0), row("fast", 4.0, 1.0)]);
        assert_eq!((summary.short_of_goal, summary.far_from_safe_floor), (2, 1));
    }

    #[test]
    fn the_summary_is_a_geometric_mean_with_its_worst_case() {
        let summary =
            summary(vec![row("fast", 36.0, 1.0), row("slow", 2.0, 1.0), row("at its floor", 3.0, 1.8)]);
        assert!((summary.geometric_mean - 3.0).abs() < 1e-9);
        assert!((summary.geometric_mean_of_everyday_cases.unwrap() - 18f64.sqrt()).abs() < 1e-9);
        assert!((summary.geometric_mean_against_baseline.unwrap() - 1.5).abs() < 1e-9);
        assert!(
            (summary.geometric_mean_of_everyday_cases_against_baseline.unwrap() - 4.5f64.sqrt()).abs() < 1e-9
        );
        assert_eq!((summary.worst_case.as_str(), summary.short_of_goal), ("slow", 1));
        assert_eq!(summary.geometric_mean_against_stock_best, None);
    }
}
