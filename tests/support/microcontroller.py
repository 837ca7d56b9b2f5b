"""Builds an exported C file and runs it: here, or as a Cortex-M4's whole firmware under QEMU."""

import subprocess
from dataclasses import dataclass

import numpy as np

STRICT = "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"
CORTEX_M4 = "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os"

_HOST = """
#include <stdio.h>
#include "model.h"
static float in[{inputs}], out[{outputs}];
int main(void) {{
  while (fread(in, sizeof in, 1, stdin)) {{
    model_predict({arguments});
    fwrite(out, sizeof out, 1, stdout);
  }}
  return 0;
}}
"""
# Semihosting reads and writes the host's files. The stack is painted, to find how far it grows.
_FIRMWARE = """
#include "model.h"
extern uint32_t data_from[], data_start[], data_end[], bss_end[], stack_top[];
static float in[{inputs}], out[{outputs}];
static uint32_t host(uint32_t call, uint32_t a, uint32_t b, uint32_t c) {{
  volatile uint32_t block[3] = {{a, b, c}};
  register uint32_t r0 __asm__("r0") = call;
  register volatile uint32_t *r1 __asm__("r1") = block;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}}
static __attribute__((noinline)) void run(void) {{
  uint32_t from = host(1, (uint32_t)"in", 1, 2), to = host(1, (uint32_t)"out", 5, 3), used;
  volatile uint32_t *at = bss_end;
  while (!host(6, from, (uint32_t)in, sizeof in)) {{
    model_predict({arguments});
    host(5, to, (uint32_t)out, sizeof out);
  }}
  while (*at == 0xdeadbeef) at++;
  used = (uint32_t)stack_top - (uint32_t)at;
  host(5, to, (uint32_t)&used, 4);
}}
void reset(void) {{
  volatile uint32_t *at = data_start, *source = data_from;
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
  while (at < data_end) *at++ = *source++;
  while (at < bss_end) *at++ = 0;
  while ((uint32_t)at < (uint32_t)stack_top - 64) *at++ = 0xdeadbeef;
  run();
  host(0x20, 0x20026, 0, 0);
}}
__attribute__((section(".vectors"), used)) static const struct {{
  uint32_t *stack;
  void (*start)(void);
}} vectors = {{stack_top, reset}};
"""
_LAYOUT = """
MEMORY {{ FLASH : ORIGIN = 0, LENGTH = {flash}  RAM : ORIGIN = 0x20000000, LENGTH = {ram} }}
ENTRY(reset)
SECTIONS {{
  .text : {{ KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); }} > FLASH
  .ARM.exidx : {{ *(.ARM.exidx*) }} > FLASH
  .data : {{ data_start = .; *(.data*) . = ALIGN(4); data_end = .; }} > RAM AT > FLASH
  .bss : {{ *(.bss*) *(COMMON) . = ALIGN(4); bss_end = .; }} > RAM
  data_from = LOADADDR(.data);
  stack_top = ORIGIN(RAM) + LENGTH(RAM);
}}
"""


@dataclass
class Firmware:
    outputs: list
    flash_bytes: int
    ram_bytes: int
    """Static memory, and the stack at its deepest."""


def _run(folder, *command, **options):
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=1200, **options)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return done.stdout


def _main(template, folder, source, inputs, like):
    """Returns the inputs' bytes. `like` has an array of each output's shape."""
    starts = [np.cumsum([0, *(each[0].size for each in side)]) for side in (inputs, like)]
    places = [
        f"{name} + {at}" for name, own in zip(("in", "out"), starts, strict=True) for at in own[:-1]
    ]
    text = template.format(inputs=starts[0][-1], outputs=starts[1][-1], arguments=", ".join(places))
    (folder / "model.h").write_bytes(source)
    (folder / "main.c").write_text(text)
    return np.hstack([each.reshape(len(each), -1) for each in inputs]).astype("<f4").tobytes()


def _outputs(content, like):
    rows = np.frombuffer(content, "<f4").reshape(len(like[0]), -1)
    parts = np.split(rows, np.cumsum([each[0].size for each in like])[:-1], 1)
    return [part.reshape(each.shape) for part, each in zip(parts, like, strict=True)]


def run_here(folder, source, inputs, like, *flags):
    content = _main(_HOST, folder, source, inputs, like)
    _run(folder, "gcc", *STRICT, *(flags or ["-O2"]), "main.c", "-o", "main", "-lm")
    return _outputs(_run(folder, "./main", input=content), like)


def run_on_a_cortex_m4(folder, source, inputs, like, flash=64_000, ram=16_000):
    """It fails to link unless it fits in that `flash` and `ram`."""
    (folder / "in").write_bytes(_main(_FIRMWARE, folder, source, inputs, like))
    (folder / "layout.ld").write_text(_LAYOUT.format(flash=flash, ram=ram))
    linking = "-nostartfiles", "--specs=nano.specs", "-Wl,--gc-sections", "-T", "layout.ld"
    _run(folder, "arm-none-eabi-gcc", *STRICT, *CORTEX_M4, *linking, "main.c", "-o", "main", "-lm")
    text, data, bss = map(int, _run(folder, "arm-none-eabi-size", "main").split()[6:9])
    board = "-M", "mps2-an386", "-display", "none", "-nic", "none", "-semihosting"
    _run(folder, "qemu-system-arm", *board, "-kernel", "main")
    content = (folder / "out").read_bytes()
    stack = int.from_bytes(content[-4:], "little")
    return Firmware(_outputs(content[:-4], like), text + data, data + bss + stack)
