//! How one phase's output reaches later ones.

use agent_model::plan::NodePlan;
use std::rc::Rc;
use std::sync::Arc;

/// Why an edge has no value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Idle {
    /// The phase of this name is not ready.
    BlockedBy(&'static str),
    /// This node does not need the phase.
    Skipped,
}

/// A phase's output, or something made of such outputs. It is read anew each time.
pub struct Edge<T> {
    /// The names of the phases that it comes from.
    sources: Vec<&'static str>,
    read: Rc<dyn Fn() -> Result<T, Idle>>,
}

impl<T> Clone for Edge<T> {
    fn clone(&self) -> Self {
        Self {
            sources: self.sources.clone(),
            read: self.read.clone(),
        }
    }
}

impl<T: 'static> Edge<T> {
    pub(crate) fn new(sources: Vec<&'static str>, read: impl Fn() -> Result<T, Idle> + 'static) -> Self {
        Self {
            sources,
            read: Rc::new(read),
        }
    }

    pub(crate) fn get(&self) -> Result<T, Idle> {
        (self.read)()
    }

    pub(crate) fn sources(&self) -> &[&'static str] {
        &self.sources
    }

    fn blocked(&self) -> Idle {
        Idle::BlockedBy(self.sources.first().copied().unwrap_or_default())
    }

    fn derive<U: 'static>(&self, derive: impl Fn(Result<T, Idle>) -> Result<U, Idle> + 'static) -> Edge<U> {
        let read = self.read.clone();
        Edge::new(self.sources.clone(), move || derive(read()))
    }

    pub fn map<U: 'static>(&self, map: fn(T) -> U) -> Edge<U> {
        self.derive(move |value| value.map(map))
    }

    /// `None` if the phase is skipped.
    pub fn optional(&self) -> Edge<Option<T>> {
        self.derive(|value| match value {
            Ok(value) => Ok(Some(value)),
            Err(Idle::Skipped) => Ok(None),
            Err(blocked @ Idle::BlockedBy(_)) => Err(blocked),
        })
    }

    /// Like `optional` if the node's plan passes the test, and otherwise `None` at once.
    pub fn when(&self, plan: &Edge<Arc<NodePlan>>, test: fn(&NodePlan) -> bool) -> Edge<Option<T>> {
        let plan = plan.clone();
        self.optional()
            .derive(move |value| if test(&*plan.get()?) { value } else { Ok(None) })
    }

    /// `None` unless the phase is ready. It never waits.
    pub fn peek(&self) -> Edge<Option<T>> {
        self.derive(|value| Ok(value.ok()))
    }

    /// The output of `other`, where this phase is skipped.
    pub fn or(&self, other: &Self) -> Self {
        let sources = [self.sources(), other.sources()].concat();
        let other = other.clone();
        let edge = self.derive(move |value| {
            if matches!(value, Err(Idle::Skipped)) {
                other.get()
            } else {
                value
            }
        });
        Self { sources, ..edge }
    }

    /// Waits until the output passes the test.
    pub fn until(&self, test: fn(&T) -> bool) -> Self {
        let blocked = self.blocked();
        self.derive(move |value| value.and_then(|value| if test(&value) { Ok(value) } else { Err(blocked) }))
    }

    /// Skips the reader unless the output passes the test.
    pub fn only_if(&self, test: fn(&T) -> bool) -> Self {
        self.derive(move |value| value.and_then(|value| if test(&value) { Ok(value) } else { Err(Idle::Skipped) }))
    }

    /// Blocked while the output passes the test. `other` is not read: it is the phase that status blames for the wait.
    pub fn held_up_by<U: 'static>(&self, other: &Edge<U>, test: fn(&T) -> bool) -> Self {
        let blocked = other.blocked();
        let edge =
            self.derive(move |value| value.and_then(|value| if test(&value) { Err(blocked) } else { Ok(value) }));
        Self {
            sources: [self.sources(), other.sources()].concat(),
            ..edge
        }
    }

    /// The first that is not ready is the one that the reader is blocked by.
    fn and<U: 'static>(self, other: Edge<U>) -> Edge<(T, U)> {
        Edge::new([self.sources(), other.sources()].concat(), move || {
            Ok((self.get()?, other.get()?))
        })
    }
}

/// No edge, one, or a tuple of them.
pub trait Edges {
    type Values: 'static;

    /// All their values.
    fn values(self) -> Edge<Self::Values>;

    /// Only that each phase is ready or skipped.
    fn all_done(self) -> Edge<()>;
}

impl Edges for () {
    type Values = ();

    fn values(self) -> Edge<()> {
        Edge::new(Vec::new(), || Ok(()))
    }

    fn all_done(self) -> Edge<()> {
        self.values()
    }
}

impl<T: 'static> Edges for &Edge<T> {
    type Values = T;

    fn values(self) -> Edge<T> {
        self.clone()
    }

    fn all_done(self) -> Edge<()> {
        self.optional().map(drop)
    }
}

impl<A: Edges, B: Edges> Edges for (A, B) {
    type Values = (A::Values, B::Values);

    fn values(self) -> Edge<Self::Values> {
        self.0.values().and(self.1.values())
    }

    fn all_done(self) -> Edge<()> {
        self.0.all_done().and(self.1.all_done()).map(drop)
    }
}

impl<A: Edges, B: Edges, C: Edges> Edges for (A, B, C) {
    type Values = (A::Values, B::Values, C::Values);

    fn values(self) -> Edge<Self::Values> {
        ((self.0, self.1), self.2).values().map(|((a, b), c)| (a, b, c))
    }

    fn all_done(self) -> Edge<()> {
        ((self.0, self.1), self.2).all_done()
    }
}

impl<A: Edges, B: Edges, C: Edges, D: Edges> Edges for (A, B, C, D) {
    type Values = (A::Values, B::Values, C::Values, D::Values);

    fn values(self) -> Edge<Self::Values> {
        ((self.0, self.1, self.2), self.3)
            .values()
            .map(|((a, b, c), d)| (a, b, c, d))
    }

    fn all_done(self) -> Edge<()> {
        ((self.0, self.1, self.2), self.3).all_done()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCKED: Result<u8, Idle> = Err(Idle::BlockedBy("a"));
    const SKIPPED: Result<u8, Idle> = Err(Idle::Skipped);

    fn edge(value: Result<u8, Idle>) -> Edge<u8> {
        Edge::new(vec!["a"], move || value)
    }

    #[test]
    fn a_skipped_phase_is_not_waited_for_and_a_blocked_one_is() {
        assert_eq!((&edge(SKIPPED), &edge(Ok(1))).all_done().get(), Ok(()));
        assert_eq!(
            (&edge(SKIPPED), &edge(BLOCKED)).all_done().get(),
            Err(Idle::BlockedBy("a"))
        );
        assert_eq!(edge(SKIPPED).optional().get(), Ok(None));
        assert_eq!(edge(BLOCKED).optional().get(), Err(Idle::BlockedBy("a")));
        assert_eq!(edge(BLOCKED).peek().get(), Ok(None));
    }

    /// Otherwise a slot that `founding` has not admitted would go on to be formatted.
    #[test]
    fn only_a_skipped_phase_gives_way_to_another() {
        assert_eq!(edge(SKIPPED).or(&edge(Ok(2))).get(), Ok(2));
        assert_eq!(edge(BLOCKED).or(&edge(Ok(2))).get(), BLOCKED);
        assert_eq!(edge(Ok(1)).or(&edge(Ok(2))).get(), Ok(1));
    }

    #[test]
    fn a_test_on_the_output_blocks_or_skips() {
        assert_eq!(edge(Ok(1)).until(|value| *value == 2).get(), BLOCKED);
        assert_eq!(edge(Ok(1)).only_if(|value| *value == 2).get(), SKIPPED);
        assert_eq!(edge(Ok(2)).until(|value| *value == 2).get(), Ok(2));
    }
}
