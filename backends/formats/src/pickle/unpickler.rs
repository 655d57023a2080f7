//! The stack machine that turns opcodes into nodes.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::{FloatRun, MAX_NAME, Node, NodeId, Pickle, opcode as op};

/// Bounds the parser's time and memory. An array takes a dozen opcodes whatever its size, a list of
/// a thousand floats takes two, and a string in a list takes about two.
const MAX_OPCODES: usize = 1 << 24;

const TRUNCATED: &str = "the pickle ends too early: its download or copy is incomplete";
const DAMAGED: &str = "the pickle is damaged";

/// Interprets a whole pickle.
pub(super) fn load(bytes: &[u8]) -> Result<Pickle<'_>> {
    let mut unpickler = Unpickler {
        rest: bytes,
        ..Unpickler::default()
    };
    for _ in 0..MAX_OPCODES {
        let position = bytes.len() - unpickler.rest.len();
        let [opcode] = unpickler.read_array()?;
        if opcode == op::STOP {
            let root = unpickler.pop()?;
            return Ok(Pickle {
                nodes: unpickler.nodes,
                root,
                size: bytes.len(),
            });
        }
        unpickler
            .step(opcode)
            .with_context(|| format!("at byte {position} of {}", bytes.len()))?;
    }
    bail!(
        "the pickle has more than {MAX_OPCODES} instructions: store its numbers as NumPy arrays, not as lists"
    )
}

/// The state of pickle's stack machine, which builds `nodes` one opcode at a time.
#[derive(Default)]
struct Unpickler<'a> {
    /// The input that is not read yet.
    rest: &'a [u8],
    nodes: Vec<Node<'a>>,
    stack: Vec<NodeId>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: HashMap<usize, NodeId>,
}

impl<'a> Unpickler<'a> {
    /// Executes one opcode.
    fn step(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            op::PROTO => {
                let version = self.read_uint(1)?;
                ensure!(
                    (2..=5).contains(&version),
                    "pickle protocol {version} is not one of 2 to 5"
                );
            }
            op::FRAME => ensure!(self.read_uint(8)? <= self.rest.len(), TRUNCATED),
            op::MARK => self.mark(),
            op::POP => _ = self.pop()?,
            op::POP_MARK | op::ADDITEMS => _ = self.pop_to_mark()?,
            op::DUP => self.stack.push(self.top()?),
            op::MEMOIZE | op::BINPUT | op::LONG_BINPUT => {
                let slot = self.memo_slot(opcode)?;
                self.memo.insert(slot, self.top()?);
            }
            op::BINGET | op::LONG_BINGET => {
                let slot = self.memo_slot(opcode)?;
                self.stack.push(*self.memo.get(&slot).context(DAMAGED)?);
            }
            op::APPEND | op::APPENDS | op::SETITEM | op::SETITEMS | op::BUILD => {
                self.mutate_top(opcode)?
            }
            _ => {
                let node = self.create(opcode)?;
                let id = self.add(node);
                self.stack.push(id);
            }
        }
        Ok(())
    }

    /// Opens a mark. If only floats follow up to an `APPENDS`, pushes them as one node.
    fn mark(&mut self) {
        self.marks.push(self.stack.len());
        if let Some((floats, rest @ [op::APPENDS, ..])) = FloatRun::split_off(self.rest) {
            self.rest = rest;
            let id = self.add(Node::Floats(floats));
            self.stack.push(id);
        }
    }

    /// Executes an opcode that creates an object.
    fn create(&mut self, opcode: u8) -> Result<Node<'a>> {
        Ok(match opcode {
            op::NONE => Node::None,
            op::NEWFALSE | op::NEWTRUE => Node::Int((opcode == op::NEWTRUE).into()),
            op::INT => Node::Int(
                str::from_utf8(self.read_line()?)?
                    .parse()
                    .context(DAMAGED)?,
            ),
            op::BININT => Node::Int(i32::from_le_bytes(self.read_array()?).into()),
            op::BININT1 => Node::Int(u8::from_le_bytes(self.read_array()?).into()),
            op::BININT2 => Node::Int(u16::from_le_bytes(self.read_array()?).into()),
            op::LONG1 => decode_long(self.read_sized(1)?),
            op::LONG4 => decode_long(self.read_sized(4)?),
            op::BINFLOAT => Node::Float(f64::from_be_bytes(self.read_array()?)),
            op::SHORT_BINUNICODE => Node::Text(self.read_sized(1)?),
            op::BINUNICODE => Node::Text(self.read_sized(4)?),
            op::BINUNICODE8 => Node::Text(self.read_sized(8)?),
            op::SHORT_BINBYTES | op::SHORT_BINSTRING => Node::Bytes(self.read_sized(1)?),
            op::BINBYTES | op::BINSTRING => Node::Bytes(self.read_sized(4)?),
            op::BINBYTES8 | op::BYTEARRAY8 => Node::Bytes(self.read_sized(8)?),
            op::EMPTY_LIST | op::EMPTY_TUPLE => Node::Sequence(Vec::new()),
            op::TUPLE1 | op::TUPLE2 | op::TUPLE3 => {
                Node::Sequence(self.pop_many(usize::from(opcode - op::TUPLE1) + 1)?)
            }
            op::TUPLE => Node::Sequence(self.pop_to_mark()?),
            op::EMPTY_DICT => Node::Dict(Vec::new()),
            op::GLOBAL | op::STACK_GLOBAL => self.global(opcode)?,
            op::REDUCE | op::NEWOBJ => self.call()?,
            op::NEWOBJ_EX => self.pop().and_then(|_keywords| self.call())?,
            op::BINPERSID => Node::Persistent(self.pop()?),
            op::EMPTY_SET => Node::Other,
            op::FROZENSET | op::OBJ => self.pop_to_mark().map(|_| Node::Other)?,
            op::EXT1 | op::EXT2 | op::EXT4 => {
                self.take(1 << (opcode - op::EXT1)).map(|_| Node::Other)?
            }
            op::NEXT_BUFFER => {
                bail!("the pickle's arrays were saved outside it, with a `buffer_callback`")
            }
            _ => bail!("{DAMAGED}: {opcode:#04x} is not an instruction"),
        })
    }

    /// Executes an opcode that changes the top object in place, since that object may already be
    /// memoised and shared.
    fn mutate_top(&mut self, opcode: u8) -> Result<()> {
        let operands = match opcode {
            op::APPEND | op::BUILD => self.pop_many(1)?,
            op::SETITEM => self.pop_many(2)?,
            _ => self.pop_to_mark()?,
        };
        let top = self.top()? as usize;
        match (&mut self.nodes[top], opcode) {
            (Node::Sequence(items), op::APPEND | op::APPENDS) => items.extend(operands),
            (Node::Dict(items), op::SETITEM | op::SETITEMS) if operands.len().is_multiple_of(2) => {
                items.extend(operands)
            }
            (Node::Call { state, .. }, op::BUILD) => *state = Some(operands[0]),
            // The contents of an unknown container and the attributes of an ordered dict are
            // dropped.
            (Node::Call { .. } | Node::Other, _) | (Node::Dict(_), op::BUILD) => {}
            _ => bail!(DAMAGED),
        }
        Ok(())
    }

    /// Reads the module and name of a `GLOBAL` from the input, or of a `STACK_GLOBAL` from the stack.
    fn global(&mut self, opcode: u8) -> Result<Node<'a>> {
        if opcode == op::GLOBAL {
            let module = self.read_line()?;
            let name = self.read_line()?;
            return Ok(Node::Global {
                module: self.add(Node::Text(module)),
                name: self.add(Node::Text(name)),
            });
        }
        let name = self.pop()?;
        let module = self.pop()?;
        ensure!(self.name(module).and(self.name(name)).is_some(), DAMAGED);
        Ok(Node::Global { module, name })
    }

    fn name(&self, id: NodeId) -> Option<&'a [u8]> {
        match self.nodes[id as usize] {
            Node::Text(name) if name.len() <= MAX_NAME => Some(name),
            _ => None,
        }
    }

    /// Records a call. The standard library's dict classes become plain dicts.
    fn call(&mut self) -> Result<Node<'a>> {
        let arguments = self.pop()?;
        let callee = self.pop()?;
        if let Node::Global { module, name } = self.nodes[callee as usize]
            && let (Some(b"collections"), Some(b"OrderedDict" | b"defaultdict")) =
                (self.name(module), self.name(name))
        {
            return Ok(Node::Dict(Vec::new()));
        }
        Ok(Node::Call {
            callee,
            arguments,
            state: None,
        })
    }

    /// The index in the memo that `opcode` writes or reads.
    fn memo_slot(&mut self, opcode: u8) -> Result<usize> {
        match opcode {
            op::MEMOIZE => Ok(self.memo.len()),
            op::BINPUT | op::BINGET => self.read_uint(1),
            _ => self.read_uint(4),
        }
    }

    fn add(&mut self, node: Node<'a>) -> NodeId {
        self.nodes.push(node);
        // No opcode adds more than three nodes, so the limit on opcodes keeps this in range.
        (self.nodes.len() - 1) as NodeId
    }

    /// The part of the stack above the last mark.
    fn above_mark(&self) -> &[NodeId] {
        &self.stack[self.marks.last().copied().unwrap_or(0)..]
    }

    fn top(&self) -> Result<NodeId> {
        self.above_mark().last().copied().context(DAMAGED)
    }

    fn pop(&mut self) -> Result<NodeId> {
        let top = self.top()?;
        self.stack.pop();
        Ok(top)
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<NodeId>> {
        ensure!(count <= self.above_mark().len(), DAMAGED);
        Ok(self.stack.drain(self.stack.len() - count..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<NodeId>> {
        let mark = self.marks.pop().context(DAMAGED)?;
        Ok(self.stack.drain(mark..).collect())
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).context(TRUNCATED)
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    /// Reads a little-endian unsigned integer of `width` bytes.
    fn read_uint(&mut self, width: usize) -> Result<usize> {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(self.take(width)?);
        Ok(usize::try_from(u64::from_le_bytes(bytes))?)
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn read_sized(&mut self, width: usize) -> Result<&'a [u8]> {
        let count = self.read_uint(width)?;
        self.take(count)
    }

    /// Consumes a line of at most `MAX_NAME` bytes, and returns it without the newline.
    fn read_line(&mut self) -> Result<&'a [u8]> {
        let end = self
            .rest
            .iter()
            .take(MAX_NAME + 1)
            .position(|&byte| byte == b'\n');
        let end = end.context(if self.rest.len() > MAX_NAME {
            DAMAGED
        } else {
            TRUNCATED
        })?;
        Ok(&self.take(end + 1)?[..end])
    }
}

/// Decodes a two's-complement integer. One of more than eight bytes becomes [`Node::Other`].
fn decode_long(bytes: &[u8]) -> Node<'_> {
    let negative = bytes.last().is_some_and(|&byte| byte >= 0x80);
    let mut extended = [if negative { 0xff } else { 0 }; 8];
    let Some(low) = extended.get_mut(..bytes.len()) else {
        return Node::Other;
    };
    low.copy_from_slice(bytes);
    Node::Int(i64::from_le_bytes(extended))
}
