//! The tables of `docs/verbs.md` say what the code does.

use std::collections::BTreeSet;
use std::sync::Arc;

use verbring_abi::ports::Verb;
use verbring_soft_hca::SoftHca;
use verbring_testing::with_time_limit;

use crate::SCENARIOS;
use crate::guest::{Guest, Map};

const MAPS: [Map; 2] = [Map::At510, Map::At610];

/// The rows of the table under `heading`, as cells.
fn table(heading: &str) -> Vec<Vec<&'static str>> {
    let (_, rest) = include_str!("../../docs/verbs.md").split_once(heading).unwrap();
    let lines = rest.lines().skip_while(|line| !line.starts_with("|---")).skip(1);
    let rows = lines.map_while(|line| line.strip_prefix('|')?.strip_suffix('|'));
    rows.map(|row| row.split('|').map(str::trim).collect()).collect()
}

/// The ports that the scenarios find working on the software adapter alone.
fn working_ports(map: Map) -> BTreeSet<u16> {
    let scenarios = SCENARIOS.iter().filter(|(file, _)| *file != "ethernet");
    let asserted = scenarios.flat_map(|(_, scenario)| {
        let guest = Guest::on(Arc::new(SoftHca::new().unwrap()), map);
        scenario(&guest);
        guest.finish()
    });
    asserted.collect()
}

#[test]
fn each_legacy_verb_has_its_ports_and_its_support() {
    with_time_limit(|| {
        let working = BTreeSet::from_iter(MAPS.into_iter().flat_map(working_ports));
        let mut rows = table("## Verbs with a legacy port").into_iter();
        for verb in Verb::ALL {
            let ports = MAPS.map(|map| map.port(*verb));
            let Some(port) = ports.into_iter().flatten().next() else { continue };
            let [early, late] = ports.map(|port| port.map_or("".into(), |at| format!("{at:#x}")));
            let (name, soft) = (format!("`{}`", verb.name()), working.contains(&port));
            let soft = if soft { "yes" } else { "no" };
            assert_eq!(rows.next(), Some(vec![&*name, &early, &late, soft, "no back end"]));
        }
        assert_eq!(rows.next(), None);
    });
}

#[test]
fn each_newer_verb_is_tested_for_the_answer_that_is_listed() {
    let errors = include_str!("../programs/api/errors.c");
    let (others, refused) = errors.split_once("void newer_verbs_are_not_supported").unwrap();
    let served =
        [others, include_str!("../programs/api/objects.c"), include_str!("../programs/api/work.c")]
            .concat();
    let rows = table("## Newer verbs");
    assert!(!rows.is_empty());
    for row in rows {
        for name in row[0].split('`').skip(1).step_by(2).map(|name| name.trim_end_matches('*')) {
            let found = (served.contains(name), refused.contains(name));
            assert_eq!(found, (row[1] == "yes", row[1] == "no"), "{name}");
        }
    }
}
