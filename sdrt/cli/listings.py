"""sdrt devices, sdrt kernels"""

import argparse

import sdrt
from sdrt.cli import common
from sdrt.printing import size_text


def add_to(commands: common.Commands) -> None:
    common.add_command(commands, "devices", "list the devices that work", list_devices)
    common.add_command(commands, "kernels", "list the registered kernels", list_kernels)


def list_devices(arguments: argparse.Namespace) -> None:
    rows = [("device", "description", "architecture", "processors", "memory")]
    for device in sdrt.devices():
        free, total = map(size_text, device.memory())
        memory = total if device.kind == "cpu" else f"{total}, {free} free"
        rows.append((device.name, device.description, device.info.architecture, str(device.info.processors), memory))
    common.print_table(rows)


def list_kernels(arguments: argparse.Namespace) -> None:
    rows = [("kernel", "device", "priority", "flags", "pattern (? marks an optional op)")]
    for kernel in sorted(sdrt.registered_kernels(), key=lambda item: item.device):
        flags = ", ".join(["capture-safe"] * kernel.capture_safe + ["replay-reusable"] * kernel.replay_reusable)
        rows.append(
            (kernel.full_name, kernel.device, str(kernel.priority), flags or "-", ", ".join(map(repr, kernel.patterns)))
        )
    common.print_table(rows)
