//! The tables of `docs/verbs.md` say what the code does.

use std::collections::BTreeSet;
use std::env;
use std::sync::Arc;

use verbring_abi::ports::Verb;
use verbring_host::hca::Hca;
use verbring_ibverbs::RealHca;
use verbring_soft_hca::SoftHca;
use verbring_testing::{has_kvm, run, verbring_run, with_time_limit};

use crate::SCENARIOS;
use crate::back_end::{NESTED, this_test};
use crate::guest::{Guest, Map};

const MAPS: [Map; 2] = [Map::At510, Map::At610];

/// The rows of the table under `heading`, as cells.
fn table(heading: &str) -> Vec<Vec<&'static str>> {
    let (_, rest) = include_str!("../../docs/verbs.md").split_once(heading).unwrap();
    let lines = rest.lines().skip_while(|line| !line.starts_with("|---")).skip(1);
    let rows = lines.map_while(|line| line.strip_prefix('|')?.strip_suffix('|'));
    rows.map(|row| row.split('|').map(str::trim).collect()).collect()
}

/// The scenarios' ports that work on the adapter that `open` gives.
fn working_ports(open: fn() -> Arc<dyn Hca>) -> BTreeSet<u16> {
    let scenarios = SCENARIOS.iter().filter(|(file, _)| *file != "ethernet");
    let asserted = scenarios.flat_map(|(_, scenario)| {
        MAPS.map(|map| {
            let guest = Guest::on(open(), map);
            scenario(&guest);
            guest.finish()
        })
    });
    asserted.flatten().collect()
}

/// Checks the names, the ports and one adapter's column, which has `otherwise` where it lacks "yes".
fn check_column(column: usize, working: &BTreeSet<u16>, otherwise: &str) {
    let mut rows = table("## Verbs with a legacy port").into_iter();
    for verb in Verb::ALL {
        let ports = MAPS.map(|map| map.port(*verb));
        let Some(port) = ports.into_iter().flatten().next() else { continue };
        let [early, late] = ports.map(|port| port.map_or("".into(), |at| format!("{at:#x}")));
        let (name, row) = (format!("`{}`", verb.name()), rows.next().unwrap());
        let support = if working.contains(&port) { "yes" } else { otherwise };
        assert_eq!([row[0], row[1], row[2], row[column]], [&*name, &early, &late, support]);
    }
    assert_eq!(rows.next(), None);
}

#[test]
fn each_legacy_verb_has_its_ports_and_its_support() {
    with_time_limit(|| {
        check_column(3, &working_ports(|| Arc::new(SoftHca::new().unwrap())), "on Ethernet")
    });
}

/// The back end drives a guest's `libibverbs.so.1` here, which has all that InfiniBand has.
#[test]
fn each_legacy_verb_passes_through_the_back_end_for_real_adapters() {
    if env::var_os(NESTED).is_some() {
        check_column(
            4,
            &working_ports(|| Arc::new(RealHca::open("soft0").unwrap())),
            "on Ethernet",
        );
    } else if has_kvm() {
        let mut guest = verbring_run!("soft");
        guest.arg(env::current_exe().unwrap()).args(this_test());
        assert!(run(guest.env(NESTED, "")).success().contains(" 1 passed"));
    }
}

#[test]
fn each_newer_verb_is_tested_for_the_answer_that_is_listed() {
    let errors = include_str!("../programs/api/errors.c");
    let (others, refused) = errors.split_once("void newer_verbs_are_not_supported").unwrap();
    let newest = include_str!("../programs/api/newest.c");
    let (newest_served, newest_refused) = newest.split_once("void unsupported").unwrap();
    let [objects, work] =
        [include_str!("../programs/api/objects.c"), include_str!("../programs/api/work.c")];
    let served = [others, objects, work, newest_served].concat();
    let refused = [refused, newest_refused].concat();
    let rows = table("## Newer verbs");
    assert!(!rows.is_empty());
    for row in rows {
        for name in row[0].split('`').skip(1).step_by(2).map(|name| name.trim_end_matches('*')) {
            let found = (served.contains(name), refused.contains(name));
            assert_eq!(found, (row[1] == "yes", row[1] == "no"), "{name}");
            // The guest's library answers these without asking what the adapter is.
            assert!(row[2].starts_with(row[1]), "{name}");
        }
    }
}
