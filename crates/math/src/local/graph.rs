//! cuDNN's backend descriptors, from their creation to what is read from them.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use gpupool_api::ffi;

use super::enter;
use crate::constants::*;
use crate::failure::ensure;
use crate::graph::*;
use crate::registry::{self, copy};
use crate::{Address, Backend, Dnn, Failure, Outcome, Place, Scalar};

#[derive(Clone)]
enum Descriptor {
    /// With its kind.
    Draft(i32, Vec<(i32, Value)>),
    Done(Arc<Node>, Arc<Facts>),
    /// Each attribute's words, and whether it is finalised.
    Pack(BTreeMap<i32, Vec<usize>>, bool),
}

fn unfinished() -> Failure {
    Failure::invalid("a descriptor has not been finalised")
}

fn finished(handle: usize) -> Outcome<(Arc<Node>, Arc<Facts>)> {
    if let Descriptor::Done(node, facts) = copy(handle)? {
        Ok((node, facts))
    } else {
        Err(unfinished())
    }
}

pub(crate) fn plan(handle: usize) -> Outcome<Plan> {
    let (node, _) = finished(handle)?;
    ensure(node.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, || "that is not a plan".into())?;
    Ok(node)
}

pub(crate) unsafe fn pack(handle: usize, plan: &Node) -> Outcome<Pack> {
    let Descriptor::Pack(words, true) = copy(handle)? else { return Err(unfinished()) };
    let list = |attribute| words.get(&attribute).map_or(&[][..], Vec::as_slice);
    let tensor = |(&id, &pointer): (&usize, &usize)| {
        let id = (id as u64).cast_signed();
        Ok(match plan.scalar_bytes(id) {
            Some(bytes) => (id, unsafe { Scalar::read(pointer, Place::Host(bytes)) }?),
            None => (id, Scalar::Device(Address(pointer as u64))),
        })
    };
    let ids = list(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS).iter();
    let tensors = ids.zip(list(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)).map(tensor);
    let workspace = list(CUDNN_ATTR_VARIANT_PACK_WORKSPACE).first().map_or(0, |&it| it as u64);
    Ok(Pack { tensors: tensors.collect::<Outcome<_>>()?, workspace: Address(workspace) })
}

pub unsafe fn cudnnBackendCreateDescriptor(kind: i32, handle: *mut usize) -> Outcome<()> {
    let descriptor = match kind {
        CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR => Descriptor::Pack(BTreeMap::new(), false),
        _ => Descriptor::Draft(kind, Vec::new()),
    };
    unsafe { registry::create(handle, descriptor) }
}

pub fn cudnnBackendDestroyDescriptor(handle: usize) -> Outcome<()> {
    registry::destroy::<Descriptor>(handle)
}

/// Changes a descriptor with `change`, which gives `None` if it is not one that takes the change.
fn change(handle: usize, change: impl FnOnce(&mut Descriptor) -> Option<()>) -> Outcome<()> {
    let refusal = || Failure::invalid("the descriptor is finalised, or has no such attribute");
    registry::with(handle, change)?.ok_or_else(refusal)
}

pub unsafe fn cudnnBackendSetAttribute(
    handle: usize,
    attribute: i32,
    kind: i32,
    count: i64,
    values: *const c_void,
) -> Outcome<()> {
    let count = usize::try_from(count).ok().filter(|&count| count <= MAX_VALUES);
    let count = count
        .ok_or_else(|| Failure::invalid(format!("an attribute has 0 to {MAX_VALUES} values")))?;
    let words = || unsafe { ffi::slice(values.cast::<usize>(), count) };
    let value = match (attribute, kind) {
        (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64)
        | (
            CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS | CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
            CUDNN_TYPE_VOID_PTR,
        ) => {
            let words = words()?.to_vec();
            return change(handle, |it| match it {
                Descriptor::Pack(all, false) => {
                    all.insert(attribute, words);
                    Some(())
                }
                _ => None,
            });
        }
        (_, CUDNN_TYPE_HANDLE) => {
            copy::<Dnn>(unsafe { ffi::get(values.cast()) }?).map(|_| Value::Handle(()))?
        }
        (_, CUDNN_TYPE_BACKEND_DESCRIPTOR) => Value::Nodes(
            words()?.iter().map(|&part| Ok(finished(part)?.0)).collect::<Outcome<_>>()?,
        ),
        _ => {
            let bytes = unsafe { ffi::slice(values.cast(), count * plain_bytes(kind)?) }?;
            Value::Plain(Plain { kind, bytes: bytes.to_vec() })
        }
    };
    value.check(attribute)?;
    change(handle, |it| match it {
        Descriptor::Draft(_, all) => {
            all.retain(|(earlier, _)| *earlier != attribute);
            all.push((attribute, value));
            Some(())
        }
        _ => None,
    })
}

pub fn cudnnBackendFinalize(backend: &dyn Backend, handle: usize) -> Outcome<()> {
    let done = match copy(handle)? {
        Descriptor::Draft(kind, values) => {
            let node = Node::new(kind, Origin::Set(values))?;
            let facts = match usual_attributes(kind) {
                Some(attributes) if kind != CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR => {
                    enter().and_then(|_| backend.describe(&node, attributes))?
                }
                _ => Facts::default(),
            };
            Descriptor::Done(node, Arc::new(facts))
        }
        Descriptor::Pack(words, _) => {
            let count = |attribute| words.get(&attribute).map_or(0, Vec::len);
            let ids = count(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
            let pointers = count(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
            ensure(ids == pointers, || format!("a pack has {ids} ids and {pointers} pointers"))?;
            Descriptor::Pack(words, true)
        }
        done @ Descriptor::Done(..) => done,
    };
    registry::with(handle, |it: &mut Descriptor| *it = done)
}

/// An attribute, as the caller will have it.
enum Reading {
    Plain(Plain),
    Nodes(Vec<Descriptor>),
}

fn read(backend: &dyn Backend, handle: usize, attribute: i32) -> Outcome<Reading> {
    let (node, known) = finished(handle)?;
    let done = |node, facts| Descriptor::Done(node, Arc::new(facts));
    match node.value(attribute) {
        Some(Value::Plain(plain)) => return Ok(Reading::Plain(plain.clone())),
        Some(Value::Nodes(nodes)) if !known.0.contains_key(&attribute) => {
            return Ok(Reading::Nodes(
                nodes.iter().map(|node| done(node.clone(), Facts::default())).collect(),
            ));
        }
        _ => {}
    }
    let form = readable(attribute)?;
    let fact = match known.0.get(&attribute) {
        Some(fact) => Some(fact.clone()),
        None => enter().and_then(|_| backend.describe(&node, &[attribute]))?.0.remove(&attribute),
    };
    match (fact.transpose()?, form) {
        (Some(Fact::Plain(plain)), _) => Ok(Reading::Plain(plain)),
        (Some(Fact::Nodes(all)), Readable::Nodes(kind, _)) => {
            let child = |(index, facts)| {
                let found = Origin::Found(Found { parent: node.clone(), attribute, index });
                let given = node.nodes(attribute).get(index).cloned();
                Ok(done(given.map_or_else(|| Node::new(kind, found), Ok)?, facts))
            };
            all.into_iter().enumerate().map(child).collect::<Outcome<_>>().map(Reading::Nodes)
        }
        _ => Err(Failure::unsupported(format!("reading attribute {attribute}"))),
    }
}

pub unsafe fn cudnnBackendGetAttribute(
    backend: &dyn Backend,
    handle: usize,
    attribute: i32,
    kind: i32,
    room: i64,
    count: *mut i64,
    values: *mut c_void,
) -> Outcome<()> {
    let room = usize::try_from(room).map_err(|_| Failure::invalid("the count is negative"))?;
    let room = if values.is_null() { 0 } else { room };
    let reading = read(backend, handle, attribute)?;
    let (own_kind, available) = match &reading {
        Reading::Plain(plain) => (plain.kind, plain.count()),
        Reading::Nodes(nodes) => (CUDNN_TYPE_BACKEND_DESCRIPTOR, nodes.len()),
    };
    ensure(kind == own_kind, || format!("attribute {attribute} is not of type {kind}"))?;
    let written = available.min(room);
    match reading {
        Reading::Plain(plain) if written > 0 => unsafe {
            let bytes = written * plain_bytes(kind)?;
            values.cast::<u8>().copy_from_nonoverlapping(plain.bytes.as_ptr(), bytes);
        },
        Reading::Plain(_) => {}
        // The caller has made descriptors for them to go into.
        Reading::Nodes(nodes) => {
            for (&target, node) in unsafe { ffi::slice(values.cast(), written) }?.iter().zip(nodes)
            {
                registry::with(target, |it: &mut Descriptor| *it = node)?;
            }
        }
    }
    let total = if room == 0 { available } else { written };
    unsafe { ffi::put_optional(count, (total as u64).cast_signed()) };
    Ok(())
}
