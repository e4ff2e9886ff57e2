//! The processes behind the gateway, on this host and on others.
//!
//! - `layout` turns the flags into degrees, and `launch` settles all else that the nodes must know.
//! - `crew` spawns one worker, and `supervisor` keeps this host's in step with the orchestrator.
//! - `master` is node 0, which has the orchestrator. `member` is any other node.

mod crew;
mod launch;
pub mod layout;
mod master;
mod member;
mod supervisor;

pub use self::launch::Launch;
pub use self::master::Master;
pub use self::member::Member;
