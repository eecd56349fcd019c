//! Applies what the worker pushes. Nothing here sends, or waits for anything but notices that are on their way.

use std::io::Write;

use gpupool_api::export;
use gpupool_wire::LinkError;
use gpupool_wire::observation::journal::Entry;
use gpupool_wire::observation::now;
use gpupool_wire::session::Notice;

use crate::observer;
use crate::part::Part;

impl Part {
    pub fn handle(&'static self, notice: Notice) -> Result<(), LinkError> {
        let session = self.session();
        // A stream or context that is not found has been destroyed since.
        match notice {
            Notice::Reached { stream, mark } => {
                if let Ok(stream) = session.streams.get(stream) {
                    session.reach(&stream, mark);
                }
            }
            Notice::Data { stream, bytes } => {
                if let Ok(stream) = session.streams.get(stream) {
                    stream.deliver(bytes);
                }
            }
            Notice::Stamp { context, mark, nanoseconds } => {
                observer::journal(|| Entry::Stamp { context, mark, nanoseconds, heard: now() })
            }
            Notice::Answer(chunk) => self.connection.take_answer_chunk(&chunk)?,
            Notice::Failed { context, error } => {
                if let Ok(legacy) = session.streams.get(context) {
                    session.stop(&legacy.context, error.into());
                }
            }
            Notice::Patch(patch) => self.mirrors.apply(&patch),
            Notice::Output { stderr: true, bytes } => _ = std::io::stderr().write_all(bytes),
            Notice::Output { stderr: false, bytes } => export::print(bytes),
            Notice::Followed { stream, mark } => self.hear_of(stream, mark),
            Notice::Placement(placement) => observer::place(self.index, &placement),
            Notice::Alive => {}
            Notice::Fatal(cause) => _ = self.lose(cause),
        }
        Ok(())
    }
}
