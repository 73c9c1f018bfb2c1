"""Compiles the programs of one graph into an object file."""

from collections.abc import Hashable

from llvmlite import binding, ir

from genexport.exporter.formats.native.llvm import entry, mailbox
from genexport.exporter.formats.native.llvm.code import BYTE, LONG, POINTER, Code, Value
from genexport.exporter.formats.native.llvm.layout import Layout, Setting
from genexport.exporter.formats.native.llvm.schedule import TURNS
from genexport.exporter.formats.native.program import Program
from genexport.runtime.bundle.signature import Signature
from genexport.runtime.sessions.native.interface import INSTRUCTION_SETS, InstructionSet, symbol

# Features that need no check, since a processor without them skips their instructions.
HINTS = {"x86_64": ("prfchw",), "aarch64": ()}


class ObjectFile:
    def __init__(self, graph: str, signature: Signature, programs: list[Program], processor: str) -> None:
        self.graph = graph
        self.processor = processor
        self.module = ir.Module(graph)
        self.module.triple = f"{processor}-unknown-linux-gnu"
        self.layout = Layout()
        settings: list[Hashable] = [*entry.argument_words(signature), *Setting, TURNS]
        for key in settings:
            self.layout.of_word(key)

        functions = [(each, entry.write_program(self.module, self.layout, signature, each)) for each in programs]
        for instruction_set in INSTRUCTION_SETS[processor]:
            table = self._kernel_table(instruction_set)
            entry.write_entry(
                self.module, symbol(graph, instruction_set.name), self.layout, signature, functions, table
            )
        mailbox.write_helper(Code(self.module, symbol(graph, "help"), [POINTER], public=True))

    def _kernel_table(self, instruction_set: InstructionSet) -> Value:
        functions = []
        for number, kernel in enumerate(self.layout.kernels):
            name = f"{type(kernel).__name__}{number}_{instruction_set.name}"
            code = Code(self.module, name, [LONG] * kernel.argument_count)
            code.allow((*instruction_set.features, *HINTS[self.processor]))
            kernel.write(code, instruction_set.name)
            code.ret_void()
            functions.append(code.function)
        table = self._constant(f"kernels_{instruction_set.name}", ir.Constant.literal_struct(functions))
        table.linkage = "internal"
        return table

    def _constant(self, name: str, value: Value) -> Value:
        variable = ir.GlobalVariable(self.module, value.type, name)
        variable.global_constant = True
        variable.initializer = value
        return variable

    def compiled(self, description: str) -> bytes:
        """The file also holds `description`, as a C string."""
        text = bytearray(description.encode() + b"\0")
        self._constant(symbol(self.graph, "description"), ir.ArrayType(BYTE, len(text))(text))

        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        machine = binding.Target.from_triple(self.module.triple).create_target_machine(reloc="pic", codemodel="small")
        self.module.data_layout = str(machine.target_data)
        parsed = binding.parse_assembly(str(self.module))
        parsed.verify()
        # The kernels are written as they should run. These passes only move variables to registers and tidy the loops.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        content: bytes = machine.emit_object(parsed)
        return content
