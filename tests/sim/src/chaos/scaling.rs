//! What Auto Scaling does to a life's instances.

use super::Life;
use crate::Instance;

impl Life {
    pub(super) fn enrol(&mut self, instance: &Instance) {
        instance.give_instance_store(self.random.usize(..3));
        instance.scale(
            if self.random.u8(..4) == 0 {
                "Warmed:Running"
            } else {
                "InService"
            },
            Some("launch"),
        );
    }

    pub(super) fn scale(&mut self, index: usize) -> &'static str {
        let instance = &self.nodes[index].instance;
        match (instance.scaling_state(), self.random.bool()) {
            ("Terminated" | "Terminating:Wait", _) => self.replace(index),
            ("Warmed:Running", _) => {
                instance.scale("InService", Some("launch"));
                "it is taken from the warm pool"
            }
            (_, true) => {
                instance.scale("Warmed:Running", Some("leave"));
                "it is sent to the warm pool"
            }
            (_, false) => {
                instance.scale("Terminated", Some("leave"));
                "it is told that it will be terminated"
            }
        }
    }

    /// Each goes on only once its agent has completed the hook.
    pub(super) fn bring_back(&mut self) {
        for index in 0..self.nodes.len() {
            if matches!(
                self.nodes[index].instance.scaling_state(),
                "Terminated" | "Warmed:Running"
            ) {
                self.scale(index);
            }
        }
    }
}
