//! A library's functions, as objdump shows them, reduced to what orders memory.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

/// What the instructions are called in the table.
pub const BARRIERS: [&str; 4] = ["sfence", "dsb st", "dmb oshst", "dmb oshld"];

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Next,
    /// To this address, or on.
    Branch(u64),
    Jump(u64),
    Call(u64),
    /// A return, or a jump to an address that is not known.
    Leave,
    Trap,
}

#[derive(Clone, Copy)]
pub struct Instruction {
    /// `load`, `store`, `st4`, one of [`BARRIERS`], or nothing.
    pub event: &'static str,
    pub flow: Flow,
}

pub struct Function {
    /// With its paths and generic arguments.
    pub symbol: String,
    pub code: BTreeMap<u64, Instruction>,
}

impl Function {
    /// A name stands for all instances, unless it has a const argument.
    pub fn is_named(&self, name: &str) -> bool {
        self.name() == name || name.ends_with('>') && self.symbol.ends_with(name)
    }

    /// The last segment of its path.
    fn name(&self) -> String {
        let mut depth = 0;
        let outside = self.symbol.chars().filter(|&letter| {
            depth += i32::from(letter == '<') - i32::from(letter == '>');
            depth == 0 && letter != '>'
        });
        outside.collect::<String>().trim_end_matches(':').rsplit("::").next().unwrap_or_default().into()
    }
}

/// Whether the library is for aarch64, and its functions by address.
pub fn read(library: &Path) -> (bool, BTreeMap<u64, Function>) {
    const EM_AARCH64: u8 = 183;
    let is_arm = std::fs::read(library).expect("the library")[18] == EM_AARCH64;
    let objdump = if is_arm { "aarch64-linux-gnu-objdump" } else { "objdump" };
    let output =
        Command::new(objdump).args(["-dC", "--no-show-raw-insn"]).arg(library).output().expect(objdump);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let mut functions = BTreeMap::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let address = |text: &str| u64::from_str_radix(text.trim(), 16).ok();
        if let Some((start, symbol)) = line.strip_suffix(">:").and_then(|line| line.split_once(" <")) {
            functions.extend(
                address(start)
                    .map(|start| (start, Function { symbol: symbol.into(), code: BTreeMap::new() })),
            );
        } else if let Some((Some(at), text)) = line.split_once(":\t").map(|(at, text)| (address(at), text)) {
            let words: Vec<_> = text.split('<').next().unwrap_or_default().split_whitespace().collect();
            let target = words.last().and_then(|word| address(word));
            let instruction = if is_arm { aarch64(&words, target) } else { x86_64(&words, target) };
            functions.last_entry().expect("a function").get_mut().code.insert(at, instruction);
        }
    }
    (is_arm, functions)
}

fn x86_64(words: &[&str], target: Option<u64>) -> Instruction {
    let (name, operands) = (words[0], words.get(1).copied().unwrap_or_default());
    let target = target.filter(|_| !operands.starts_with('*'));
    let flow = match name {
        "ret" => Flow::Leave,
        "int3" | "ud2" => Flow::Trap,
        "jmp" => target.map_or(Flow::Leave, Flow::Jump),
        "call" => target.map_or(Flow::Next, Flow::Call),
        _ if name.starts_with('j') => target.map_or(Flow::Next, Flow::Branch),
        _ => Flow::Next,
    };
    let writes = ["mov", "vmov", "xor", "or"].iter().any(|start| name.starts_with(start));
    let event = match name {
        "sfence" => "sfence",
        _ if writes && operands.ends_with(')') && !operands.ends_with("(%rsp)") => "store",
        _ => "",
    };
    Instruction { event, flow }
}

fn aarch64(words: &[&str], target: Option<u64>) -> Instruction {
    let name = words[0];
    let flow = match name {
        "ret" | "br" => Flow::Leave,
        "brk" | "udf" => Flow::Trap,
        "b" => target.map_or(Flow::Leave, Flow::Jump),
        "bl" => target.map_or(Flow::Next, Flow::Call),
        "cbz" | "cbnz" | "tbz" | "tbnz" => target.map_or(Flow::Next, Flow::Branch),
        _ if name.starts_with("b.") => target.map_or(Flow::Next, Flow::Branch),
        _ => Flow::Next,
    };
    let on_stack = words.iter().any(|word| word.starts_with("[sp") || word.starts_with("[x29"));
    let event = match BARRIERS.into_iter().find(|&barrier| barrier == words.join(" ")) {
        Some(barrier) => barrier,
        None if name == "st4" => "st4",
        None if name.starts_with("st") && !on_stack => "store",
        None if name.starts_with("ld") && !on_stack => "load",
        None => "",
    };
    Instruction { event, flow }
}
