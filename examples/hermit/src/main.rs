//! `exchange FOLDER OWN PEER`: two guests send, write, read and add to each other, and check it all.
//! They have the names OWN and PEER, and meet through files in a folder that both can see.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use verbring_app::{Device, QueuePair, Remote};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS: u32 = 200;
const LEN: usize = 10_000;
const PATIENCE: Duration = Duration::from_secs(60);

fn pattern(name: &str) -> Vec<u8> {
    (0..LEN).map(|index| name.as_bytes()[0] ^ (index % 251) as u8).collect()
}

/// Leaves `bytes` in one file, and waits for as many in another.
fn swap(own: String, peer: String, bytes: &[u8]) -> Result<Vec<u8>> {
    fs::write(own, bytes)?;
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        match fs::read(&peer) {
            Ok(theirs) if theirs.len() == bytes.len() => return Ok(theirs),
            // A sleep would take a timer interrupt, which QEMU's emulated AMD-V may deliver twice.
            _ => thread::yield_now(),
        }
    }
    Err(format!("the peer has not written {peer}").into())
}

/// The peer's memory at `there` is a counter, and then `LEN` bytes.
async fn exchange(device: &Device, qp: &QueuePair, there: Remote, own: &str) -> Result<()> {
    let written = qp.write(device.register(pattern(own))?, .., there.offset(8));
    let (read, copy) = qp.read(device.buffer(LEN)?, .., there.offset(8)).await;
    assert!(written.await.0? == LEN && read? == LEN && *copy == pattern(own));

    assert_eq!(qp.fetch_add(there, 40).await?, 0);
    assert_eq!(qp.compare_swap(there, 39, 1).await?, 40);
    assert_eq!(qp.compare_swap(there, 40, 42).await?, 40);

    // An operation takes its buffer, and gives it back with the outcome.
    let mut outgoing = device.buffer(16)?;
    let mut incoming = outgoing.split_off(8)?;
    for round in 0..ROUNDS {
        let square = u64::from(round * round).to_le_bytes();
        outgoing.copy_from_slice(&square);
        let receive = qp.receive_message(incoming, ..);
        let (sent, received);
        (sent, outgoing) = qp.send_with_immediate(outgoing, .., round).await;
        (received, incoming) = receive.await;
        assert_eq!((sent?, received?.immediate, &*incoming), (8, Some(round), &square[..]));
    }
    Ok(())
}

fn run() -> Result<()> {
    let [_, folder, own, peer] = &Vec::from_iter(env::args())[..] else {
        return Err("usage: exchange FOLDER OWN PEER".into());
    };
    let meet = |topic, bytes: &[u8]| {
        swap(format!("{folder}/{own}.{topic}"), format!("{folder}/{peer}.{topic}"), bytes)
    };
    let device = verbring_app::connect()?;
    let qp = device.queue_pair(4)?;
    let mut window = device.expose(device.buffer(8 + LEN)?)?;
    qp.connect(meet("endpoint", &qp.endpoint().to_bytes())?[..].try_into()?)?;
    // This comes second, so it also says that the peer has connected.
    let there = meet("remote", &window.remote().to_bytes())?[..].try_into()?;
    device.block_on(device.timeout(PATIENCE, exchange(&device, &qp, there, own)))??;

    // The peer's sends came after all that it did to this guest's memory.
    assert_eq!(window.words()?[0].load(Relaxed), 42);
    assert!(window.into_buffer()[8..] == pattern(peer));
    println!("{own}: {ROUNDS} sends, a write, a read and 3 atomics were right");
    Ok(())
}

fn main() {
    if let Err(error) = run() {
        eprintln!("exchange: {error}");
        std::process::exit(1);
    }
}
