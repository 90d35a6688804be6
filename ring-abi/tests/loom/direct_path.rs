//! The direct path's lock, inboxes and hints.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use crate::direct::{Control, Holder};
use crate::entry::Head;
use crate::inbox::{INBOX_LINES, Inbox};
use crate::model_lines as model;

fn message(value: u32) -> Head {
    Head { imm_data: value, ..Head::default() }
}

#[test]
fn rule_17_the_lock_has_one_holder_who_sees_what_the_last_one_left() {
    model(1, |lines| {
        // Loom fails when nothing orders two accesses to a cell.
        let (control, cursor) = (Control::new(lines), Rc::new(Cell::new(0)));
        let step = move |holder, cursor: &Cell<u32>| {
            let locked = control.try_lock(holder);
            if locked {
                cursor.set(cursor.get() + 1);
                control.unlock();
            }
            u32::from(locked)
        };
        let theirs = cursor.clone();
        let guest = thread::spawn(move || step(Holder::Guest, &theirs));
        let steps = step(Holder::Host, &cursor) + guest.join().unwrap();
        assert!(steps > 0 && cursor.get() == steps);
    });
}

#[test]
fn rule_19_a_message_appears_whole() {
    model(INBOX_LINES, |lines| {
        let inbox = Inbox::new(lines);
        let requester = thread::spawn(move || inbox.publish(0, message(7)));
        if inbox.has_message(0) {
            assert_eq!(inbox.head(0).imm_data, 7);
            assert!(!inbox.has_message(1));
        }
        assert_eq!(requester.join().unwrap(), 1);
    });
}

#[test]
fn rule_20_an_acknowledgement_comes_with_its_verdict() {
    model(INBOX_LINES, |lines| {
        let inbox = Inbox::new(lines);
        inbox.publish(0, message(7));
        let responder = thread::spawn(move || {
            inbox.refuse(0, message(7), 9);
            inbox.acknowledge(1);
        });
        if inbox.acknowledged() == 1 {
            assert_eq!(inbox.head(0).flags, 9);
        }
        responder.join().unwrap();
    });
}

#[test]
fn rule_23_a_host_that_takes_over_misses_no_message() {
    model(INBOX_LINES, |lines| {
        let inbox = Inbox::new(lines);
        inbox.set_hint(1);
        let requester = thread::spawn(move || {
            inbox.publish(0, message(7));
            inbox.hint_after_news() == 0
        });
        inbox.set_hint(0);
        let (found, woken) = (inbox.has_message(0), requester.join().unwrap());
        assert!(found || woken, "asleep on a message");
    });
}

#[test]
fn rule_23_a_host_that_takes_over_misses_no_acknowledgement() {
    model(2 * INBOX_LINES, |lines| {
        let (first, second) = lines.split_at(INBOX_LINES);
        let (own, peers) = (Inbox::new(first), Inbox::new(second));
        own.set_hint(1);
        let responder = thread::spawn(move || {
            peers.acknowledge(1);
            own.hint_after_news() == 0
        });
        own.set_hint(0);
        let (found, woken) = (peers.acknowledged() == 1, responder.join().unwrap());
        assert!(found || woken, "asleep on an acknowledgement");
    });
}
