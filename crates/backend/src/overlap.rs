//! The ways in which a GPU runs *minor* work beside *major* work.

/// How [`Backend::overlap`](crate::Backend::overlap) orders its two pieces of work against the rest. Both follow all earlier major work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overlap {
    /// All later work follows both.
    Closed,
    /// A `Closed` overlap must come next. Until that has ended, only exchanges and its minor work follow this one's minor work, and may
    /// use its results. That spares the major work a wait, which takes time even when there is nothing left to wait for.
    Open,
    /// As `Closed`, for two [projections](crate::Backend::staggers_projections). The minor one has a stream of its own, so this may be
    /// part of a `Closed` overlap's major work.
    Staggered,
}
