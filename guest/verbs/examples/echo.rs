//! A client and an echo server in one guest, on an ordinary executor.
//!
//! The guest here is this process. In a unikernel only the platform differs.

use std::sync::Arc;

use futures_lite::future::{block_on, try_zip};
use verbring_guest::{Device, Error, Options, QueuePair};

const WORDS: [&str; 3] = ["rings", "not", "exits"];

async fn server(device: &Device, qp: &QueuePair) -> Result<(), Error> {
    let mut buffer = device.buffer(64)?;
    for _ in WORDS {
        let (len, message) = qp.receive(buffer, ..).await;
        let sent;
        (sent, buffer) = qp.send(message, ..len?).await;
        sent?;
    }
    Ok(())
}

async fn client(device: &Device, qp: &QueuePair) -> Result<(), Error> {
    for word in WORDS {
        let reply = qp.receive(device.buffer(64)?, ..);
        let mut request = device.buffer(word.len())?;
        request.copy_from_slice(word.as_bytes());
        qp.send(request, ..).await.0?;
        let (len, reply) = reply.await;
        assert_eq!(&reply[..len?], word.as_bytes());
        println!("echoed {word}");
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let adapter = Arc::new(verbring_soft_hca::SoftHca::new()?);
    let platform = verbring_inproc::Machine::new(adapter, Default::default())?;
    let device = Device::connect(platform, Options::default())?;
    let a = device.queue_pair(4)?;
    let b = device.queue_pair(4)?;
    a.connect(b.endpoint())?;
    b.connect(a.endpoint())?;
    block_on(try_zip(server(&device, &a), client(&device, &b)))?;
    Ok(())
}

#[test]
fn the_example_runs() {
    verbring_testing::with_time_limit(|| main().unwrap());
}
