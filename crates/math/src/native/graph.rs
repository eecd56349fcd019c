//! Builds cuDNN's backend descriptors, and reads them. Planning is slow, so each is kept under its own encoding.

use std::sync::Arc;

use super::Libraries;
use super::scope::{Lower, Scope};
use crate::constants::*;
use crate::failure::ensure;
use crate::graph::*;
use crate::{Failure, Outcome, Place};

/// More than any attribute of fixed length has, in case a library reads one without regard to its count.
const LEAST_BUFFER_WORDS: usize = 16;

/// The bytes, aligned for any type.
fn buffer(bytes: &[u8]) -> Vec<u128> {
    let mut words = vec![0; bytes.len().div_ceil(16).max(LEAST_BUFFER_WORDS)];
    for (word, part) in words.iter_mut().zip(bytes.chunks(16)) {
        let mut padded = [0; 16];
        padded[..part.len()].copy_from_slice(part);
        *word = u128::from_ne_bytes(padded);
    }
    words
}

fn wide(count: usize) -> i64 {
    (count as u64).cast_signed()
}

impl Lower for Arc<Node> {
    fn lower(&self, scope: &mut Scope) -> Outcome<usize> {
        if let Some(&raw) = scope.desk.nodes.get(self.encoded()) {
            return Ok(raw);
        }
        let raw = match &self.origin {
            Origin::Set(values) => {
                let raw = scope.blank(self.kind)?;
                values
                    .iter()
                    .try_for_each(|(attribute, value)| scope.assign(raw, *attribute, value))?;
                // SAFETY: the descriptor is the library's.
                unsafe { scope.libraries.cudnnBackendFinalize(raw) }.map(|()| raw)?
            }
            Origin::Found(Found { parent, attribute, index }) => {
                let parent = parent.lower(scope)?;
                let found = scope.children(parent, *attribute)?.get(*index).copied();
                found.ok_or_else(|| Failure::invalid("a descriptor comes from another device"))?
            }
        };
        scope.desk.store(self, raw)?;
        scope.keep(raw);
        Ok(raw)
    }
}

impl Scope<'_> {
    fn blank(&mut self, kind: i32) -> Outcome<usize> {
        // SAFETY: writes to the scope's local.
        let create = |libraries: &Libraries, raw| unsafe {
            libraries.cudnnBackendCreateDescriptor(kind, raw)
        };
        self.make(create, Libraries::cudnnBackendDestroyDescriptor)
    }

    /// # Safety
    /// `values` has `count` of type `kind`, and any pointer in it is one that the library may follow as it will.
    unsafe fn set<T>(
        &self,
        raw: usize,
        attribute: i32,
        kind: i32,
        count: usize,
        values: &[T],
    ) -> Outcome<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.libraries.cudnnBackendSetAttribute(
                raw,
                attribute,
                kind,
                wide(count),
                values.as_ptr().cast(),
            )
        }
    }

    fn assign(&mut self, raw: usize, attribute: i32, value: &Value) -> Outcome<()> {
        // SAFETY: a node's values suit its attributes, and the descriptors and the handle are the library's own.
        unsafe {
            match value {
                Value::Plain(plain) => {
                    self.set(raw, attribute, plain.kind, plain.count(), &buffer(&plain.bytes))
                }
                Value::Handle(()) => {
                    self.set(raw, attribute, CUDNN_TYPE_HANDLE, 1, &[self.desk.handle])
                }
                Value::Nodes(nodes) => {
                    let parts = nodes.iter().map(|node| node.lower(self));
                    let mut parts = parts.collect::<Outcome<Vec<_>>>()?;
                    parts.push(0);
                    self.set(raw, attribute, CUDNN_TYPE_BACKEND_DESCRIPTOR, nodes.len(), &parts)
                }
            }
        }
    }

    /// Says how many values there are, which may be more than there was room for.
    ///
    /// # Safety
    /// `values` is null, or has room for `room` of type `kind`. For descriptors they are blank ones.
    unsafe fn get<T>(
        &self,
        raw: usize,
        attribute: i32,
        kind: i32,
        room: usize,
        values: *mut T,
    ) -> Outcome<usize> {
        let mut count = 0;
        // SAFETY: the caller's promise, and a local.
        unsafe {
            self.libraries.cudnnBackendGetAttribute(
                raw,
                attribute,
                kind,
                wide(room),
                &raw mut count,
                values.cast(),
            )
        }?;
        Ok(count.try_into().unwrap_or(0))
    }

    /// The descriptors in an attribute, which go with the scope.
    fn children(&mut self, raw: usize, attribute: i32) -> Outcome<Vec<usize>> {
        const TYPE: i32 = CUDNN_TYPE_BACKEND_DESCRIPTOR;
        let Readable::Nodes(kind, most) = readable(attribute)? else { return Ok(Vec::new()) };
        // SAFETY: it has no room.
        let counted =
            || unsafe { self.get(raw, attribute, TYPE, 0, std::ptr::null_mut::<usize>()) };
        let room = most.map_or_else(counted, Ok)?.min(MAX_VALUES);
        let mut children = (0..room).map(|_| self.blank(kind)).collect::<Outcome<Vec<_>>>()?;
        if room > 0 {
            // SAFETY: they are blank, and that many.
            let count = unsafe { self.get(raw, attribute, TYPE, room, children.as_mut_ptr()) }?;
            children.truncate(count);
        }
        Ok(children)
    }

    fn fact(&mut self, raw: usize, attribute: i32) -> Outcome<Fact> {
        match readable(attribute)? {
            Readable::Plain(kind, room) => {
                let each = plain_bytes(kind)?;
                let mut words = buffer(&vec![0; room * each]);
                // SAFETY: there is that much room.
                let count = unsafe { self.get(raw, attribute, kind, room, words.as_mut_ptr()) }?;
                let bytes = words.iter().flat_map(|word| word.to_ne_bytes());
                Ok(Fact::Plain(Plain { kind, bytes: bytes.take(count.min(room) * each).collect() }))
            }
            Readable::Nodes(kind, _) => {
                let usual = usual_attributes(kind).unwrap_or_default();
                let children = self.children(raw, attribute)?;
                Ok(Fact::Nodes(
                    children.into_iter().map(|child| self.facts(child, usual)).collect(),
                ))
            }
        }
    }

    pub fn facts(&mut self, raw: usize, attributes: &[i32]) -> Facts {
        Facts(attributes.iter().map(|&attribute| (attribute, self.fact(raw, attribute))).collect())
    }

    /// cuDNN reads a tensor that is passed by value on the host, so the plan, and not the pack, says which those are.
    pub fn pack(&mut self, pack: &Pack, plan: &Node) -> Outcome<usize> {
        ensure(plan.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, || {
            "that is not a plan".into()
        })?;
        let (mut ids, mut pointers, count) = (Vec::new(), Vec::new(), pack.tensors.len());
        for (id, tensor) in &pack.tensors {
            ids.push(*id);
            pointers.push(tensor.raw(plan.scalar_bytes(*id).map_or(Place::Device, Place::Host))?);
        }
        let raw = self.blank(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?;
        // SAFETY: the counts are the arrays', and the only pointers to the host are to the pack's own scalars.
        unsafe {
            self.set(raw, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, &ids)?;
            self.set(
                raw,
                CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                CUDNN_TYPE_VOID_PTR,
                count,
                &pointers,
            )?;
            self.set(
                raw,
                CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                CUDNN_TYPE_VOID_PTR,
                1,
                &[pack.workspace.raw()],
            )?;
            self.libraries.cudnnBackendFinalize(raw).map(|()| raw)
        }
    }
}
