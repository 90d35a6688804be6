//! The tables that a run prints.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, TableComponent, presets};

use crate::results::Metric::{CpuPerOperation, ExitsPerOperation};
use crate::results::Results;
use crate::statistics::{Summary, figure};
use crate::subject::Route;
use crate::targets::Verdict;

pub fn write(out: &mut impl Write, results: &Results, verdicts: &[Verdict]) -> io::Result<()> {
    writeln!(out, "{}", results.machine)?;
    notes(results).iter().try_for_each(|note| writeln!(out, "{note}"))?;
    let routes = Route::ALL.map(Route::name);
    let routes = if results.machine.kvm.is_some() { &routes[..] } else { &routes[..2] };
    let tables = [
        comparison(results, routes),
        costs(results, routes),
        references(results),
        targets(results, verdicts),
    ];
    for table in tables.iter().filter(|table| !table.is_empty()) {
        writeln!(out, "\n{}", table.trim_fmt())?;
    }
    let count = |met| verdicts.iter().filter(|verdict| verdict.met == Some(met)).count();
    if let Some(load) = results.machine.excess_load() {
        writeln!(
            out,
            "\nThe machine was too busy for these figures to mean anything: other work took \
             {:.0}% of its processors.\nNo target is judged. Run again when it is idle.",
            load.others * 100.0
        )?;
    } else if verdicts.iter().any(|verdict| verdict.met.is_some()) {
        writeln!(out, "\nTargets: {} met, {} missed.", count(true), count(false))?;
    }
    Ok(())
}

fn notes(results: &Results) -> Vec<String> {
    let Results { machine, rounds, .. } = results;
    let routes = match &machine.kvm_error {
        None => {
            "native: no VM. ring: a KVM guest with rings. exit: a KVM guest with an exit per call."
                .into()
        }
        Some(error) => format!(
            "KVM cannot be used: {error}\n\
             So \"ring\" is the guest library and the device in one process, \
             a \"VM\" is a process, and there are no exits to measure."
        ),
    };
    let method = format!("Medians of {rounds} interleaved rounds, ± half the interquartile range.");
    let mut notes = vec![routes, method];
    notes.extend(results.guest.iter().map(|guest| format!("The guest program is {guest}.")));
    let real = machine.has_real_adapter();
    if real {
        let adapter = &machine.adapter;
        notes.push(format!(
            "The adapter is {adapter}, which \"native\" reaches through libibverbs. \
             The targets are the software adapter's, so none is judged."
        ));
    }
    let cautions = [
        (machine.debug_build, "This is a debug build, so the figures mean little. Use --release."),
        (results.quick, "This is a quick run: its samples are too short to judge the targets by."),
        (machine.cpus == 1, "There is one core, so the rows that are meant for two share it."),
        (!machine.ucx && !real, "ucx_perftest is not installed, so nothing is compared with UCX."),
    ];
    notes.extend(cautions.iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_string()));
    notes
}

/// An empty table. The columns from index `first_figure` on hold figures, and are right-aligned.
fn table(header: Vec<String>, first_figure: usize) -> Table {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_style(TableComponent::HeaderLines, '-');
    table.set_header(header);
    for column in table.column_iter_mut() {
        column.set_padding((if column.index == 0 { 0 } else { 2 }, 0));
        if column.index >= first_figure {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}

fn strings<const N: usize>(texts: [&str; N]) -> Vec<String> {
    texts.map(String::from).into()
}

fn median(summary: Option<Summary>) -> String {
    summary.map_or_else(String::new, |summary| figure(summary.median))
}

fn with_spread(summary: Option<Summary>) -> String {
    let Some(summary) = summary else { return String::new() };
    format!("{} {:>4}", figure(summary.median), format!("±{:.0}%", summary.spread() * 100.0))
}

fn comparison(results: &Results, routes: &[&str]) -> Table {
    let bases = || routes.iter().filter(|route| **route != "ring");
    let mut header = strings(["", ""]);
    header.extend(routes.iter().map(|route| route.to_string()));
    header.extend(bases().map(|base| format!("ring/{base}")));
    let mut table = table(header, 2);
    for row in &results.rows {
        for (index, &metric) in row.metrics.iter().enumerate() {
            let mut line = strings([if index == 0 { &row.title } else { "" }, metric.unit()]);
            line.extend(routes.iter().map(|route| with_spread(row.summary(route, metric))));
            let ratio = |base| row.over_rounds(|round| round.ratio("ring", base, metric));
            line.extend(bases().map(|base| median(ratio(base))));
            if line[2..].iter().any(|cell| !cell.is_empty()) {
                table.add_row(line);
            }
        }
    }
    let (native, ring) = results.footprints.iter().partition::<Vec<_>, _>(|f| f.series == "native");
    for (native, ring) in native.into_iter().zip(ring) {
        let kib = |bytes: u64| format!("{}     ", figure(bytes as f64 / 1024.0));
        let title = format!("Memory per idle QP, depth {}", ring.depth);
        table.add_row([title, "KiB".into(), kib(native.bytes_per_qp), kib(ring.bytes_per_qp)]);
    }
    table
}

fn costs(results: &Results, routes: &[&str]) -> Table {
    let mut columns = Vec::from_iter(routes.iter().map(|route| (*route, CpuPerOperation)));
    if results.machine.kvm.is_some() {
        columns.extend([("ring", ExitsPerOperation), ("exit", ExitsPerOperation)]);
    }
    let mut header = strings(["Cost per operation"]);
    header.extend(columns.iter().map(|(route, metric)| format!("{route}: {}", metric.unit())));
    let mut table = table(header, 1);
    for row in results.rows.iter().filter(|row| row.summary("ring", CpuPerOperation).is_some()) {
        let figures = columns.iter().map(|&(route, metric)| median(row.summary(route, metric)));
        table.add_row(Vec::from_iter([row.title.clone()].into_iter().chain(figures)));
    }
    table
}

fn references(results: &Results) -> Table {
    let mut table = table(strings(["Measured beside", "reference", "", ""]), 3);
    for row in &results.rows {
        let names = row.series.iter().map(|series| series.name);
        for name in names.filter(|name| !Route::ALL.map(Route::name).contains(name)) {
            let summary = row.summary(name, row.metrics[0]);
            table.add_row([&row.title, name, row.metrics[0].unit(), &with_spread(summary)]);
        }
    }
    table
}

fn targets(results: &Results, verdicts: &[Verdict]) -> Table {
    let mut table = table(strings(["Row", "measure", "measured", "target", ""]), 2);
    for Verdict { row, measure, target, measured, met } in verdicts {
        let verdict = match met {
            Some(true) => "met",
            Some(false) => "MISSED",
            None if measured.is_some() => "not judged",
            None if measure.contains("UCX") && !results.machine.ucx => "not installed",
            None if results.machine.kvm.is_none() => "needs KVM",
            None => "not measured",
        };
        table.add_row([*row, measure, &with_spread(*measured), &target.to_string(), verdict]);
    }
    table
}
