//! The table of `profile=true`.

use kiln_ops::cpu_peak;
use kiln_ops::profile::{Entry, Work};
use kiln_train::{Placement, Profiled};
use serde_json::json;

use crate::report::Report;
use crate::workload::has_gpu;

pub(super) fn table(profiled: &Profiled, placement: &Placement) -> Report {
    let (steps, mut report) = (profiled.steps as f64, Report::default());
    let mut rows: Vec<_> =
        profiled.entries.iter().map(|(name, &entry)| (&name[..], entry)).collect();
    rows.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
    let timed: f64 = rows.iter().map(|(_, entry)| entry.seconds).sum();
    let flops: f64 = rows.iter().map(|(_, entry)| entry.work.flops).sum();
    rows.push(("outside kernels", Entry { seconds: profiled.seconds - timed, ..Entry::default() }));
    let work = Work { flops, bytes: 0.0 };
    rows.push(("whole step", Entry { calls: 0, seconds: profiled.seconds, work }));

    let device = &placement.devices()[0].name;
    report.say(format!("profile of {device}, for each of the {steps} steps after the first:"));
    report.say(format!("{:<26}{:>7}{:>11}{:>8}", "", "calls", "ms", "share"));
    let mut operations = Vec::new();
    for (name, Entry { calls, seconds, work }) in rows {
        let rate = match work {
            Work { flops, .. } if flops > 0.0 => format!("{:10.1} GFLOP/s", flops / seconds / 1e9),
            Work { bytes, .. } if bytes > 0.0 => format!("{:10.1} GB/s", bytes / seconds / 1e9),
            _ => String::new(),
        };
        let (calls, share) = (calls as f64 / steps, seconds / profiled.seconds);
        let count = if calls > 0.0 { format!("{calls:.0}") } else { String::new() };
        let (milliseconds, percent) = (1e3 * seconds / steps, 100.0 * share);
        report.say(format!("{name:<26}{count:>7}{milliseconds:11.2}{percent:7.1}%{rate}"));
        operations.push(json!({
            "name": name, "calls": calls, "seconds": seconds / steps, "share": share,
            "flops": work.flops / steps, "bytes": work.bytes / steps,
        }));
    }
    report.set("operations", operations);
    report.set("flops", flops / steps);
    if placement.first_and_count().1 == 1 && !has_gpu(placement) {
        let peak = cpu_peak(placement.precision());
        let percent = 100.0 * flops / profiled.seconds / peak;
        report.say(format!("that is {percent:.0}% of this CPU's peak, {:.0} GFLOP/s", peak / 1e9));
        report.set("peak_flops_per_second", peak);
    }
    report
}
