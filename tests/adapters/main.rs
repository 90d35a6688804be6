//! Real adapters. Most of this needs Soft-RoCE, and runs only in the lab: `.ci/run lab`.

mod choice;
mod devices;
mod failures;
mod guests;
mod memory;
mod peers;
mod receipts;
mod sequences;

const TRANSPORTS: [&str; 2] = ["ring", "exit"];
