//! A guest of HermitCore's kind, which knows only the legacy ports, on both of their maps.

mod back_end;
mod discovery;
mod documentation;
mod ethernet;
mod ethernet_library;
mod events;
mod guest;
mod handles;
mod memory;
mod polling;
mod program;
mod recorder;
mod runner;
mod sizes;
mod traffic;

use std::collections::BTreeSet;

use verbring_abi::ports::Verb;
use verbring_testing::with_time_limit;

use guest::{Guest, Map};

type Scenario = fn(&Guest);

/// Makes a test for each map from each scenario, and lists them.
macro_rules! scenarios {
    ($($file:ident { $($name:ident)* })*) => {
        const SCENARIOS: &[(&str, Scenario)] = &[$($((stringify!($file), $file::$name)),*),*];

        $($(mod $name {
            use super::*;

            #[test]
            fn at_510() {
                with_time_limit(|| play(Map::At510, $file::$name));
            }

            #[test]
            fn at_610() {
                with_time_limit(|| play(Map::At610, $file::$name));
            }
        })*)*
    };
}

scenarios! {
    discovery { lookups device_and_port }
    traffic { reliable unreliable datagrams multicast shared_receives xrc refused_requests }
    polling { extended }
    memory { reregistration windows pool_is_reused }
    events { completion_events asynchronous_events closing_ends_a_wait }
    sizes { inputs_end_as_in_2017 outputs_end_as_in_2017 }
    ethernet { raw_packets work_queues scaling flow_rules bad_flow_rules }
}

/// Plays a scenario on a new guest, and returns the ports whose results it asserted.
fn play(map: Map, scenario: Scenario) -> BTreeSet<u16> {
    let guest = Guest::new(map);
    scenario(&guest);
    guest.finish()
}

#[test]
fn every_port_has_an_asserted_result() {
    with_time_limit(|| {
        let later = (0x610..=0x669).filter(|port| *port != 0x668).collect();
        for (map, ports) in [(Map::At510, BTreeSet::from_iter(0x510..=0x570)), (Map::At610, later)]
        {
            assert_eq!(ports, Verb::ALL.iter().filter_map(|verb| map.port(*verb)).collect());
            let asserted =
                SCENARIOS.iter().flat_map(|(_, scenario)| play(map, *scenario)).collect();
            let missed: Vec<_> = ports.difference(&asserted).map(|p| Verb::at_port(*p)).collect();
            assert_eq!(missed, [], "{map:?}");
        }
    });
}
