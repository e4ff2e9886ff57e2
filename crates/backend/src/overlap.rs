//! The ways in which a GPU runs *minor* work beside *major* work.

/// How [`Backend::overlap`](crate::Backend::overlap) orders its two pieces of work against the rest. Both follow all earlier major work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    /// All later work follows both.
    Closed,
    /// Later major work does not follow the minor work until the next `Closed` overlap has ended, and must not use its results before.
    /// Exchanges and that overlap's minor work do follow it. This spares the major work a wait, which takes about 6 µs even when there is
    /// nothing left to wait for.
    Open,
    /// As `Closed`, for two [projections](crate::Backend::staggers_projections). The minor one has a stream of its own, so this may be
    /// part of a `Closed` overlap's major work.
    Staggered,
}
