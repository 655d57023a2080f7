//! Decodes one instruction: its guard, modifiers and operands, and which file implements it.

use anyhow::{Context, Result, bail, ensure};

use super::module::Names;
use super::registers::{Predicate, Register, per_lane};
use super::scalar::{Scalar, Type};
use super::{Action, Instruction, Mask, Operation};
use super::{convert, float, integer, load_store, parse, warp_level};

/// An instruction that is being decoded. Each modifier must be taken by the code that implements
/// it, so that none is ignored by accident.
pub struct Decoder<'a, 'n> {
    pub names: &'n mut Names<'a>,
    pub opcode: &'a str,
    modifiers: Vec<&'a str>,
    pub operands: Vec<&'a str>,
    pub member_mask: Option<Register>,
}

/// Decodes the instruction `text`. Fails on any modifier that is not implemented.
pub fn decode<'a>(names: &mut Names<'a>, line: usize, text: &'a str) -> Result<Instruction> {
    let (guard, rest) = match text.strip_prefix('@') {
        Some(guarded) => {
            let (guard, rest) = split_word(guarded);
            (Some(predicate(names, guard)?), rest)
        }
        None => (None, text),
    };
    let (mnemonic, operands) = split_word(rest);
    let mut modifiers: Vec<_> = mnemonic.split('.').collect();
    let mut decoder = Decoder {
        names,
        opcode: modifiers.remove(0),
        modifiers,
        operands: parse::operands(operands),
        member_mask: None,
    };
    let action = decoder.action()?;
    if let Some(modifier) = decoder.modifiers.first() {
        bail!("`.{modifier}` is not implemented");
    }
    let words: Vec<_> = text.split_whitespace().collect();
    Ok(Instruction {
        guard,
        member_mask: decoder.member_mask,
        action,
        source: format!("line {line} `{}`", words.join(" ")),
    })
}

/// The text up to the first space or brace, and the rest.
fn split_word(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| c.is_whitespace() || c == '{');
    let (word, rest) = text.split_at(end.unwrap_or(text.len()));
    (word, rest.trim_start())
}

fn predicate<'a>(names: &mut Names<'a>, text: &'a str) -> Result<Predicate> {
    Ok(Predicate {
        register: names.register(text.trim_start_matches('!'))?,
        negated: text.starts_with('!'),
    })
}

impl<'a> Decoder<'a, '_> {
    /// Decodes control flow itself, and passes any other opcode to the module that implements it.
    fn action(&mut self) -> Result<Action> {
        let operation = match self.opcode {
            "bra" => {
                self.take("uni");
                return Ok(Action::Branch(self.names.label(self.operand(0)?)?));
            }
            "ret" | "exit" => return Ok(Action::Exit),
            "bar" | "barrier" if !self.modifiers.contains(&"warp") => {
                self.require(&["sync"])?;
                ensure!(
                    self.operands == ["0"],
                    "only barrier 0 of the whole block is implemented"
                );
                self.await_whole_warp();
                return Ok(Action::Barrier);
            }
            "trap" => {
                Box::new(|_: &mut _, _: &mut crate::warp::Block, _| bail!("the kernel trapped"))
            }
            "ld" | "st" | "atom" | "red" | "cp" | "cvta" => load_store::decode(self)?,
            "mov" | "selp" | "cvt" => convert::decode(self)?,
            "bar" | "activemask" | "shfl" | "vote" | "ldmatrix" | "movmatrix" | "mma" => {
                warp_level::decode(self)?
            }
            _ => match self.take_type()? {
                operand_type if operand_type.is_float() => float::decode(self, operand_type)?,
                operand_type => integer::decode(self, operand_type)?,
            },
        };
        Ok(Action::Execute(operation))
    }

    /// Takes the modifier, and says whether the instruction has it.
    pub fn take(&mut self, modifier: &str) -> bool {
        self.take_any(&[modifier]).is_some()
    }

    /// Takes the first modifier that is one of `choices`.
    pub fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        let index = self
            .modifiers
            .iter()
            .position(|modifier| choices.contains(modifier))?;
        Some(self.modifiers.remove(index))
    }

    /// Takes modifiers that the instruction must have.
    pub fn require(&mut self, modifiers: &[&str]) -> Result<()> {
        for modifier in modifiers {
            ensure!(self.take(modifier), "only implemented with `.{modifier}`");
        }
        Ok(())
    }

    /// Takes the first modifier that is a type.
    pub fn take_type(&mut self) -> Result<Type> {
        let mut modifiers = self.modifiers.iter().enumerate();
        let (index, found) = modifiers
            .find_map(|(index, modifier)| Some((index, Type::parse(modifier)?)))
            .context("no type that is implemented")?;
        self.modifiers.remove(index);
        Ok(found)
    }

    pub fn operand(&self, index: usize) -> Result<&'a str> {
        self.operands
            .get(index)
            .copied()
            .context("too few operands")
    }

    pub fn register(&mut self, index: usize) -> Result<Register> {
        self.names.register(self.operand(index)?)
    }

    pub fn predicate(&mut self, index: usize) -> Result<Predicate> {
        let text = self.operand(index)?;
        predicate(self.names, text)
    }

    /// The registers of an operand such as `{%r1, %r2}`, or the one register of a scalar operand.
    pub fn vector(&mut self, index: usize) -> Result<Vec<Register>> {
        let elements = parse::elements(self.operand(index)?).into_iter();
        elements
            .map(|element| self.names.register(element))
            .collect()
    }

    /// The registers of an instruction that has `N` scalar operands.
    pub fn registers<const N: usize>(&mut self) -> Result<[Register; N]> {
        ensure!(
            self.operands.len() == N,
            "only implemented with {N} operands"
        );
        let registers: Result<Vec<_>> = (0..N).map(|index| self.register(index)).collect();
        Ok(registers?[..].try_into()?)
    }

    /// Makes the instruction wait until all lanes of the warp have reached it.
    pub fn await_whole_warp(&mut self) {
        self.member_mask = Some(self.names.layout.constant(Mask::MAX.into()));
    }

    /// `d = f(a)` in each lane.
    pub fn unary<A: Scalar, D: Scalar>(
        &mut self,
        f: impl Fn(A) -> D + Send + Sync + 'static,
    ) -> Result<Operation> {
        let [d, a] = self.registers()?;
        Ok(Box::new(move |warp, _, mask| {
            let a = warp.registers.read(a);
            warp.registers.write(d, per_lane(|lane| f(a[lane])), mask);
            Ok(())
        }))
    }

    /// `d = f(a, b)` in each lane.
    pub fn binary<A: Scalar, B: Scalar, D: Scalar>(
        &mut self,
        f: impl Fn(A, B) -> D + Send + Sync + 'static,
    ) -> Result<Operation> {
        let [d, a, b] = self.registers()?;
        Ok(Box::new(move |warp, _, mask| {
            let a = warp.registers.read(a);
            let b = warp.registers.read(b);
            warp.registers
                .write(d, per_lane(|lane| f(a[lane], b[lane])), mask);
            Ok(())
        }))
    }

    /// `d = f(a, b, c)` in each lane.
    pub fn ternary<A: Scalar, B: Scalar, C: Scalar, D: Scalar>(
        &mut self,
        f: impl Fn(A, B, C) -> D + Send + Sync + 'static,
    ) -> Result<Operation> {
        let [d, a, b, c] = self.registers()?;
        Ok(Box::new(move |warp, _, mask| {
            let a = warp.registers.read(a);
            let b = warp.registers.read(b);
            let c = warp.registers.read(c);
            warp.registers
                .write(d, per_lane(|lane| f(a[lane], b[lane], c[lane])), mask);
            Ok(())
        }))
    }

    /// `setp`. The comparisons that end in `u` also hold if an operand is a NaN.
    #[expect(
        clippy::neg_cmp_op_on_partial_ord,
        reason = "the negation is what admits a NaN"
    )]
    pub fn compare<T: Scalar + PartialOrd>(&mut self) -> Result<Operation> {
        ensure!(!self.modifiers.is_empty(), "no comparison");
        match self.modifiers.remove(0) {
            "eq" => self.binary(|a: T, b: T| a == b),
            "ne" => self.binary(|a: T, b: T| (a < b) | (a > b)),
            "lt" | "lo" => self.binary(|a: T, b: T| a < b),
            "le" | "ls" => self.binary(|a: T, b: T| a <= b),
            "gt" | "hi" => self.binary(|a: T, b: T| a > b),
            "ge" | "hs" => self.binary(|a: T, b: T| a >= b),
            "equ" => self.binary(|a: T, b: T| !(a < b) & !(a > b)),
            "neu" => self.binary(|a: T, b: T| a != b),
            "ltu" => self.binary(|a: T, b: T| !(a >= b)),
            "leu" => self.binary(|a: T, b: T| !(a > b)),
            "gtu" => self.binary(|a: T, b: T| !(a <= b)),
            "geu" => self.binary(|a: T, b: T| !(a < b)),
            "num" => self.binary(|a: T, b: T| a.partial_cmp(&b).is_some()),
            "nan" => self.binary(|a: T, b: T| a.partial_cmp(&b).is_none()),
            other => bail!("`.{other}` is not implemented"),
        }
    }
}
