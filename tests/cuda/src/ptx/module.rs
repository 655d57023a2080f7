//! A PTX module: its version, its variables, and the declarations and labels of its kernel.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::Kernel;
use super::decoder;
use super::parse::{self, Statement};
use super::registers::{Register, RegisterLayout, SpecialRegister};
use super::scalar::Type;
use crate::memory::GlobalMemory;
use crate::settings::parse_version;

/// What CubeCL loads: one kernel, with every function inlined.
pub struct Module {
    /// The CUDA release of the compiler, where the header tells it. An older driver refuses the module.
    pub release: Option<(u32, u32)>,
    pub kernel: Kernel,
}

impl Module {
    /// Decodes the text. The module's global variables are allocated in `global`.
    pub fn load(ptx: &str, global: &mut GlobalMemory) -> Result<Self> {
        let text = parse::strip(ptx);
        let statements = parse::statements(&text)?;
        let mut loader = Loader {
            names: Names::new(&statements),
            kernel: Kernel {
                name: String::new(),
                params: Vec::new(),
                max_threads: u32::MAX,
                static_shared_bytes: 0,
                local_bytes: 0,
                registers: RegisterLayout::default(),
                instructions: Vec::new(),
            },
            dynamic_shared: Vec::new(),
            global,
        };
        for (line, statement) in statements {
            loader
                .add(line, statement)
                .with_context(|| format!("kernel {}, line {line}", loader.kernel.name))?;
        }
        loader.kernel.registers = loader.names.layout;
        let after_release = ptx.split("Cuda compilation tools, release ").nth(1);
        Ok(Self {
            release: after_release.and_then(|rest| parse_version(rest.split(',').next()?)),
            kernel: loader.kernel,
        })
    }
}

/// The registers of one `{ }` scope.
#[derive(Default)]
struct Scope<'a> {
    /// Whether each declared name is wide. `%r<9>` is held as `%r`.
    declared: HashMap<&'a str, bool>,
    /// Registers are laid out when they are first used.
    used: HashMap<&'a str, Register>,
}

/// What the names in a kernel's instructions stand for.
pub struct Names<'a> {
    pub layout: RegisterLayout,
    scopes: Vec<Scope<'a>>,
    /// Each variable's address in its state space.
    variables: HashMap<&'a str, u64>,
    /// The index of the instruction after each label.
    labels: HashMap<&'a str, usize>,
}

impl<'a> Names<'a> {
    fn new(statements: &[(usize, Statement<'a>)]) -> Self {
        let mut labels = HashMap::new();
        let mut instructions = 0;
        for &(_, statement) in statements {
            match statement {
                Statement::Instruction(_) => instructions += 1,
                Statement::Label(name) => {
                    labels.insert(name, instructions);
                }
                _ => {}
            }
        }
        Self {
            layout: RegisterLayout::default(),
            scopes: Vec::new(),
            variables: HashMap::new(),
            labels,
        }
    }

    pub fn label(&self, name: &str) -> Result<usize> {
        let target = self.labels.get(name).copied();
        target.with_context(|| format!("no label `{name}`"))
    }

    /// The value of a literal, or the address of a variable.
    pub fn constant(&self, name: &str) -> Option<u64> {
        parse::literal(name).or_else(|| self.variables.get(name).copied())
    }

    /// The register of a scalar operand.
    pub fn register(&mut self, name: &'a str) -> Result<Register> {
        let family = name.trim_end_matches(|c: char| c.is_ascii_digit());
        for scope in self.scopes.iter_mut().rev() {
            if let Some(&wide) = scope.declared.get(name).or(scope.declared.get(family)) {
                return Ok(*scope
                    .used
                    .entry(name)
                    .or_insert_with(|| self.layout.add(wide)));
            }
        }
        if name == "_" {
            Ok(self.layout.add(false))
        } else if let Some(special) = SpecialRegister::parse(name) {
            Ok(self.layout.add_special(special))
        } else if let Some(bits) = self.constant(name) {
            Ok(self.layout.constant(bits))
        } else {
            bail!("unknown operand `{name}`")
        }
    }
}

/// A declaration such as `.shared .align 16 .b8 tile[512]`.
struct Variable<'a> {
    name: &'a str,
    element_bytes: usize,
    /// 0 for `[]`.
    bytes: usize,
    alignment: usize,
}

impl<'a> Variable<'a> {
    /// Parses a declaration such as `.shared .align 4 .b8 tile[256]`.
    fn parse(declaration: &'a str) -> Result<Self> {
        let words: Vec<_> = declaration.split_whitespace().collect();
        let element = words
            .iter()
            .find_map(|word| Type::parse(word.strip_prefix('.')?));
        let element_bytes = element.context("a variable without a known type")?.bits() / 8;
        let last = words[words.len() - 1];
        let (name, length) = match last.split_once('[') {
            None => (last, 1),
            Some((name, "]")) => (name, 0),
            Some((name, length)) => (name, length.trim_end_matches(']').parse()?),
        };
        // After `.ptr`, `.align` describes the memory that a parameter points to.
        let alignment = match words.iter().position(|&word| word == ".align") {
            Some(index) if !words.contains(&".ptr") => words[index + 1].parse()?,
            _ => element_bytes,
        };
        Ok(Self {
            name,
            element_bytes,
            bytes: element_bytes * length,
            alignment,
        })
    }

    /// Adds the variable to a state space of `size` bytes, and returns its offset.
    fn append_to(&self, size: &mut usize) -> usize {
        let offset = size.next_multiple_of(self.alignment);
        *size = offset + self.bytes;
        offset
    }
}

struct Loader<'a, 'g> {
    names: Names<'a>,
    kernel: Kernel,
    /// `.extern .shared` variables, which get their address once the static ones are known.
    dynamic_shared: Vec<Variable<'a>>,
    global: &'g mut GlobalMemory,
}

impl<'a> Loader<'a, '_> {
    /// Adds one statement of the module's text to the kernel being loaded.
    fn add(&mut self, line: usize, statement: Statement<'a>) -> Result<()> {
        match statement {
            Statement::Signature(text) => self.add_signature(text)?,
            Statement::OpenScope => self.names.scopes.push(Scope::default()),
            Statement::CloseScope => drop(self.names.scopes.pop()),
            Statement::Label(_) => {}
            Statement::Directive(text) => self.add_directive(text)?,
            Statement::Instruction(text) => {
                for variable in self.dynamic_shared.drain(..) {
                    let offset = variable.append_to(&mut self.kernel.static_shared_bytes);
                    self.names.variables.insert(variable.name, offset as u64);
                }
                let instruction = decoder::decode(&mut self.names, line, text)
                    .with_context(|| format!("unknown instruction `{text}`"))?;
                self.kernel.instructions.push(instruction);
            }
        }
        Ok(())
    }

    /// Reads the kernel's name, parameters and thread limit from its `.entry`.
    fn add_signature(&mut self, text: &'a str) -> Result<()> {
        let Some((_, entry)) = text.split_once(".entry") else {
            bail!("functions that are not inlined are not implemented: `{text}`");
        };
        ensure!(
            self.kernel.name.is_empty(),
            "a module may have only one kernel"
        );
        let (name, rest) = entry.split_once('(').context("no parameter list")?;
        let (params, directives) = rest.split_once(')').context("no parameter list")?;
        self.kernel.name = name.trim().to_owned();
        let mut size = 0;
        for declaration in parse::operands(params) {
            let variable = Variable::parse(declaration)?;
            let offset = variable.append_to(&mut size);
            self.names.variables.insert(variable.name, offset as u64);
            self.kernel.params.push(offset..size);
        }
        for directive in directives.split('.').skip(1) {
            match directive.split_once(' ') {
                Some(("maxntid", sides)) => {
                    let sides = parse::operands(sides).into_iter().map(str::parse::<u32>);
                    self.kernel.max_threads = sides.product::<Result<_, _>>()?;
                }
                Some(("minnctapersm", _)) => {}
                _ => bail!("unknown directive `.{directive}`"),
            }
        }
        Ok(())
    }

    /// Declares the registers or the variable that a directive names.
    fn add_directive(&mut self, text: &'a str) -> Result<()> {
        if text.starts_with(".pragma") {
            return Ok(());
        }
        if let Some(declaration) = text.strip_prefix(".reg") {
            return self.declare_registers(declaration.trim());
        }
        let (declaration, initializer) = text.split_once('=').unwrap_or((text, ""));
        let variable = Variable::parse(declaration)?;
        let words: Vec<_> = declaration.split_whitespace().collect();
        let address = match words[..] {
            [".extern", ".shared", ..] => {
                self.dynamic_shared.push(variable);
                return Ok(());
            }
            [".shared", ..] => variable.append_to(&mut self.kernel.static_shared_bytes) as u64,
            [".local", ..] => variable.append_to(&mut self.kernel.local_bytes) as u64,
            [".global", ..] => self.allocate_global(&variable, initializer)?,
            _ => bail!("unknown directive `{text}`"),
        };
        self.names.variables.insert(variable.name, address);
        Ok(())
    }

    /// Adds the registers of a `.reg` directive to the innermost scope.
    fn declare_registers(&mut self, declaration: &'a str) -> Result<()> {
        let (type_name, names) = declaration
            .split_once(char::is_whitespace)
            .context("no name")?;
        let scope = self
            .names
            .scopes
            .last_mut()
            .context("a register outside the kernel")?;
        for name in parse::operands(names) {
            let family = name.split_once('<').map_or(name, |(family, _)| family);
            scope.declared.insert(family, type_name.ends_with("64"));
        }
        Ok(())
    }

    /// Allocates and initialises a `.global` variable, and returns its address.
    fn allocate_global(&mut self, variable: &Variable, initializer: &str) -> Result<u64> {
        let address = self.global.allocate(variable.bytes)?;
        let bytes = self.global.bytes(address, variable.bytes)?;
        let size = variable.element_bytes;
        for (element, text) in bytes.chunks_mut(size).zip(parse::elements(initializer)) {
            let bits = parse::literal(text).with_context(|| format!("`{text}` is no literal"))?;
            element.copy_from_slice(&bits.to_le_bytes()[..size]);
        }
        Ok(address)
    }
}
