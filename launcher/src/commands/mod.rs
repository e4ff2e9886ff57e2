//! One module a command.

pub mod bench;
pub mod doctor;
pub mod generate;
pub mod inventory;
pub mod node;
pub mod plan;
pub mod probe;
mod report_file;
pub mod scaling;
pub mod serve;
pub mod worker;
