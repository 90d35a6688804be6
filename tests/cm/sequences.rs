//! Seeded random sequences of calls, by one program that prints all that it can observe.

use std::env;

use verbring_testing::{has_kvm, is_in_lab, run};

use crate::{LAB_ADDRESS, Side, guests, turn_in_lab};

/// Each round has a seed of its own. `VERBRING_SEED` and `VERBRING_ROUNDS` choose others.
fn account(side: Side, address: &str, rounds: &str) -> Option<String> {
    let program = guests::program("sequences").filter(|_| has_kvm())?;
    let seed = env::var("VERBRING_SEED").unwrap_or("1".into());
    let rounds = env::var("VERBRING_ROUNDS").unwrap_or(rounds.into());
    let mut command = side.command();
    command.arg(program).args([address, &seed, &rounds]);
    Some(run(command.args((side != Side::Soft).then_some("wait"))).success())
}

#[track_caller]
fn expect_every_outcome(account: &str) {
    for outcome in [
        "CONNECT_REQUEST status 0 data 56",
        "CONNECT_REQUEST status 0 data 180",
        "CONNECT_RESPONSE status 0 data 196",
        "ESTABLISHED status 0 data 0",
        "ESTABLISHED status 0 data 136",
        "REJECTED status 8 data 148",
        "REJECTED status 28 data 148",
        "UNREACHABLE status 2",
        "DISCONNECTED status 0",
        "bind: Address already in use",
        "connect: Invalid argument",
        "MAX_DEST_RD_ATOMIC",
        "RNR_RETRY",
    ] {
        assert!(account.contains(outcome), "no {outcome:?}");
    }
}

#[track_caller]
fn expect_same(found: &str, expected: &str) {
    let [found, expected] = [found, expected].map(|account| Vec::from_iter(account.lines()));
    if let Some(line) = (0..expected.len()).find(|line| found.get(*line) != expected.get(*line)) {
        let round = expected[..line].iter().rposition(|line| line.starts_with("seed")).unwrap_or(0);
        panic!("{}\nbut found\n{:?}", expected[round..=line].join("\n"), found.get(line));
    }
    assert_eq!(found.len(), expected.len());
}

#[test]
fn the_software_adapter_meets_every_outcome_and_repeats_itself() {
    let Some(first) = account(Side::Soft, "127.0.0.1", "40") else { return };
    expect_every_outcome(&first);
    expect_same(&account(Side::Soft, "127.0.0.1", "40").unwrap(), &first);
}

#[test]
fn the_software_adapter_and_a_guest_agree_with_native_calls_on_soft_roce() {
    let _turn = turn_in_lab();
    let in_lab = |side| is_in_lab().then(|| account(side, LAB_ADDRESS, "24")).flatten();
    let Some(soft) = in_lab(Side::Soft) else { return };
    expect_every_outcome(&soft);
    for side in [Side::Native, Side::Guest] {
        // In a starved lab the program can take the machine for idle while an event is on its way.
        // A true difference shows in every attempt.
        let mut found = String::new();
        for _ in 0..3 {
            found = in_lab(side).unwrap();
            if found == soft {
                break;
            }
        }
        expect_same(&soft, &found);
    }
}
